//! Blocks until a descriptor is readable or another thread calls `wake`. Events are edge-triggered.
//!
//! On Linux a socket is registered under the user's descriptor, so that a source needs no second descriptor. The user
//! may close it at any time, and its number may be reused. So it is deregistered only if the number still refers to the
//! same socket. Other file types have no unique inode, and other systems remove a registration when its descriptor is
//! closed, so in those cases a duplicate descriptor is registered.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

const WAKER_TOKEN: Token = Token(0);
const EVENT_CAPACITY: usize = 256;

pub(crate) struct Poller {
    /// Only the stripe locks this.
    state: Mutex<PollState>,
    registry: Arc<Registry>,
    waker: Waker,
}

struct PollState {
    poll: Poll,
    events: Events,
    /// The tokens that `take_ready_tokens` has not yet reported, without duplicates.
    ready_tokens: Vec<usize>,
}

pub(crate) struct Registration {
    raw_fd: RawFd,
    socket_inode: Option<u64>,
    registry: Arc<Registry>,
    /// Owns `raw_fd` if that is a duplicate of the user's descriptor.
    _duplicate: Option<OwnedFd>,
}

/// Returns the inode of the socket that `raw_fd` refers to. Returns `None` for other file types, for a closed
/// descriptor, and on systems other than Linux.
fn find_socket_inode(raw_fd: RawFd) -> Option<u64> {
    if cfg!(not(target_os = "linux")) {
        return None;
    }
    // SAFETY: all zeros is a valid `stat`. `fstat` writes one, and doesn't modify `raw_fd`, whoever owns it.
    let status = unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(raw_fd, &mut status) == 0).then_some(status)?
    };
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino as _)
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        let registry = Arc::new(poll.registry().try_clone()?);
        let waker = Waker::new(poll.registry(), WAKER_TOKEN)?;
        let state = PollState { poll, events: Events::with_capacity(EVENT_CAPACITY), ready_tokens: Vec::new() };
        Ok(Self { state: Mutex::new(state), registry, waker })
    }

    /// Registers `descriptor` for readability under `token`, which must not be zero.
    pub fn register(&self, descriptor: BorrowedFd<'_>, token: usize) -> io::Result<Registration> {
        // Registration fails if another source has registered the same descriptor number for the same file. Rejected
        // duplicates stay open during the loop, so that each new duplicate gets a different number.
        let mut duplicates = Vec::new();
        let socket_inode = find_socket_inode(descriptor.as_raw_fd());
        if socket_inode.is_none() {
            duplicates.push(descriptor.try_clone_to_owned()?);
        }
        loop {
            let raw_fd = duplicates.last().map_or(descriptor.as_raw_fd(), OwnedFd::as_raw_fd);
            match self.registry.register(&mut SourceFd(&raw_fd), Token(token), Interest::READABLE) {
                Ok(()) => {
                    return Ok(Registration {
                        raw_fd,
                        socket_inode,
                        registry: Arc::clone(&self.registry),
                        _duplicate: duplicates.pop(),
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    duplicates.push(descriptor.try_clone_to_owned()?)
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Makes the current or the next call of `wait` return.
    pub fn wake(&self) {
        // This fails only if the waker's counter is saturated, in which case `wait` returns anyway.
        let _ = self.waker.wake();
    }

    /// Blocks until an event arrives, `wake` is called or `timeout` elapses. It may return spuriously.
    pub fn wait(&self, mut timeout: Duration) {
        let PollState { poll, events, ready_tokens } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // epoll rounds its timeout up to a millisecond, so a shorter wait uses `ppoll` on the epoll descriptor.
        #[cfg(target_os = "linux")]
        {
            // epoll also adds up to 0.5% of slack to its timeout.
            let epoll_timeout = Duration::from_millis((timeout - timeout / 128).as_millis() as u64);
            if epoll_timeout.is_zero() && !timeout.is_zero() {
                let mut epoll = libc::pollfd { fd: poll.as_raw_fd(), events: libc::POLLIN, revents: 0 };
                // SAFETY: both pointers are valid for the whole call, and there is one `pollfd`.
                unsafe { libc::ppoll(&mut epoll, 1, &super::to_timespec(timeout), std::ptr::null()) };
            }
            timeout = epoll_timeout;
        }
        // An interruption by a signal is treated as a spurious return.
        while poll.poll(events, Some(std::mem::take(&mut timeout))).is_ok() {
            ready_tokens
                .extend(events.iter().filter(|event| event.token() != WAKER_TOKEN).map(|event| event.token().0));
            if events.iter().count() < EVENT_CAPACITY {
                break;
            }
        }
        ready_tokens.sort_unstable();
        ready_tokens.dedup();
    }

    /// Calls `handle_token` with each token that has had an event since the last call.
    pub fn take_ready_tokens(&self, mut handle_token: impl FnMut(usize)) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        for token in state.ready_tokens.drain(..) {
            handle_token(token);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // If the user has closed `raw_fd`, the stale registration causes at most spurious wake-ups, until the
        // socket itself is closed.
        if find_socket_inode(self.raw_fd) == self.socket_inode {
            let _ = self.registry.deregister(&mut SourceFd(&self.raw_fd));
        }
    }
}
