//! The name of a task in reports: the type of its closure and the source line that submitted it, or a label.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::panic::Location;
use std::sync::OnceLock;

use foldhash::fast::FixedState;

/// A name that can be stored in a constant. Equal names may have different addresses.
pub(crate) enum TaskName {
    Closure { get_type_name: fn() -> &'static str, get_type_id: fn() -> TypeId },
    Text(&'static str),
}

/// The source location at which a type of closure was first submitted. A type's name does not include a line number.
struct CallSite {
    closure_id: TypeId,
    location: &'static Location<'static>,
}

static CALL_SITES: AppendOnlySet<CallSite, 4096> = AppendOnlySet::new();
static LABELS: AppendOnlySet<TaskName, 1024> = AppendOnlySet::new();

impl TaskName {
    pub const EMPTY: &'static Self = &Self::Text("");

    pub const fn of<F: 'static>() -> Self {
        Self::Closure { get_type_name: std::any::type_name::<F>, get_type_id: TypeId::of::<F> }
    }

    pub const fn new(text: &'static str) -> Self {
        Self::Text(text)
    }

    /// Returns the interned name for `label`, or `None` if the table of labels has no slot for it.
    #[inline]
    pub fn intern_label(label: &'static str) -> Option<&'static Self> {
        let is_match = |name: &Self| matches!(name, Self::Text(text) if std::ptr::eq(*text, label));
        LABELS.get_or_insert_with(FixedState::default().hash_one(label.as_ptr()), is_match, || Self::Text(label))
    }

    pub fn as_str(&self) -> &'static str {
        match *self {
            Self::Closure { get_type_name, .. } => get_type_name(),
            Self::Text(text) => text,
        }
    }

    pub fn get_closure_id(&self) -> Option<TypeId> {
        match *self {
            Self::Closure { get_type_id, .. } => Some(get_type_id()),
            Self::Text(_) => None,
        }
    }

    /// Records the caller's location, unless one is already recorded for this closure. If `self` is a constant, every
    /// call after the first costs one comparison.
    #[inline(always)]
    #[track_caller]
    pub fn record_call_site(&self) {
        if let Self::Closure { get_type_id, .. } = *self {
            let closure_id = get_type_id();
            let location = Location::caller();
            CALL_SITES.get_or_insert_with(
                FixedState::default().hash_one(closure_id),
                move |call_site| call_site.closure_id == closure_id,
                move || CallSite { closure_id, location },
            );
        }
    }

    /// For a closure, returns the name of the enclosing function, followed by the call site if one is recorded. Any
    /// other name is returned unchanged.
    pub fn format_with_call_site(&self) -> String {
        let full_name = self.as_str();
        let function_name = full_name.trim_end_matches("::{{closure}}");
        if function_name != full_name
            && let Some(location) = self.get_closure_id().and_then(find_call_site)
        {
            return format!("{function_name} ({}:{})", location.file(), location.line());
        }
        function_name.into()
    }
}

fn find_call_site(closure_id: TypeId) -> Option<&'static Location<'static>> {
    let hash = FixedState::default().hash_one(closure_id);
    let call_site = CALL_SITES.find_value(hash, |call_site| call_site.closure_id == closure_id)?;
    Some(call_site.location)
}

/// The limit on linear probing, which keeps a lookup fast when the set is full.
const MAX_PROBE_COUNT: usize = 32;

/// A fixed-capacity hash set without removal. Lookups take no lock.
struct AppendOnlySet<T, const SLOT_COUNT: usize>([OnceLock<T>; SLOT_COUNT]);

impl<T, const SLOT_COUNT: usize> AppendOnlySet<T, SLOT_COUNT> {
    const fn new() -> Self {
        Self([const { OnceLock::new() }; SLOT_COUNT])
    }

    fn iter_probe_sequence(&self, hash: u64) -> impl Iterator<Item = &OnceLock<T>> {
        (0..MAX_PROBE_COUNT).map(move |offset| &self.0[(hash as usize % SLOT_COUNT + offset) % SLOT_COUNT])
    }

    fn find_value(&self, hash: u64, is_match: impl Fn(&T) -> bool) -> Option<&T> {
        self.iter_probe_sequence(hash).map_while(OnceLock::get).find(|value| is_match(value))
    }

    /// Returns `None` if every slot in the probe sequence of `hash` holds another value.
    #[inline(always)]
    fn get_or_insert_with(&self, hash: u64, is_match: impl Fn(&T) -> bool, make_value: impl Fn() -> T) -> Option<&T> {
        match self.0[hash as usize % SLOT_COUNT].get() {
            Some(value) if is_match(value) => Some(value),
            _ => self.get_or_insert_slow_path(hash, is_match, make_value),
        }
    }

    #[cold]
    #[inline(never)]
    fn get_or_insert_slow_path(
        &self,
        hash: u64,
        is_match: impl Fn(&T) -> bool,
        make_value: impl Fn() -> T,
    ) -> Option<&T> {
        for slot in self.iter_probe_sequence(hash) {
            let value = slot.get_or_init(&make_value);
            if is_match(value) {
                return Some(value);
            }
        }
        None
    }
}
