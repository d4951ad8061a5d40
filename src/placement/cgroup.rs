//! Reads the CPU limits of the process's cgroup, under cgroup v1 or v2.

use std::collections::BTreeSet;
use std::path::Path;

use super::read::read_cpu_list;
use crate::os::sysfs::Directory;

/// An entry of the mount table.
struct Mount {
    /// The cgroup at the root of the mount. A container's mount exposes only the container's subtree.
    root: String,
    mount_point: String,
    file_system_type: String,
    options: String,
}

impl Mount {
    fn new(root: &str, mount_point: &str, file_system_type: &str, options: &str) -> Self {
        // The kernel writes spaces and backslashes in paths as octal escapes.
        let unescape_path = |path: &str| path.replace("\\040", " ").replace("\\134", "\\");
        Self {
            root: unescape_path(root),
            mount_point: unescape_path(mount_point),
            file_system_type: file_system_type.into(),
            options: options.into(),
        }
    }

    fn from_mountinfo_line(line: &str) -> Option<Self> {
        let (mount_part, file_system_part) = line.split_once(" - ")?;
        let mut mount_fields = mount_part.split(' ').skip(3);
        let mut file_system_fields = file_system_part.split(' ');
        let root = mount_fields.next()?;
        let mount_point = mount_fields.next()?;
        let file_system_type = file_system_fields.next()?;
        let options = file_system_fields.nth(1)?;
        Some(Self::new(root, mount_point, file_system_type, options))
    }

    fn from_mounts_line(line: &str) -> Option<Self> {
        let mut fields = line.split(' ').skip(1);
        Some(Self::new("/", fields.next()?, fields.next()?, fields.next()?))
    }
}

fn read_mounts(root: &Directory) -> Vec<Mount> {
    if let Some(text) = root.read_text("proc/self/mountinfo") {
        return text.lines().filter_map(Mount::from_mountinfo_line).collect();
    }
    // Snapshots of other hosts have only the older format.
    let text = root.read_text("proc/mounts").or_else(|| root.read_text("proc/self/mounts")).unwrap_or_default();
    text.lines().filter_map(Mount::from_mounts_line).collect()
}

/// Returns the directory of the process's cgroup for `controller`, followed by those of its mounted ancestors.
fn find_cgroup_directories(root: &Directory, controller: &str) -> Vec<Directory> {
    let contains_controller = |names: &str| names.split(',').any(|name| name == controller);
    let is_v1_mount = |mount: &Mount| {
        mount.file_system_type == controller
            || mount.file_system_type == "cgroup" && contains_controller(&mount.options)
    };
    let mut mounts = read_mounts(root);
    let is_v1 = mounts.iter().any(is_v1_mount);
    mounts.retain(|mount| if is_v1 { is_v1_mount(mount) } else { mount.file_system_type == "cgroup2" });

    let memberships = root.read_text("proc/self/cgroup").unwrap_or_default();
    let membership = memberships
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .find(|(controllers, _)| if is_v1 { contains_controller(controllers) } else { controllers.is_empty() });
    let cgroup_path = match membership {
        Some((_, path)) => path.to_owned(),
        None => root.read_text("proc/self/cpuset").unwrap_or_default(),
    };

    // Search in reverse, because a later mount hides an earlier one at the same mount point.
    let containing_mount = mounts.iter().rev().find_map(|mount| {
        let relative_path = Path::new(&cgroup_path).strip_prefix(&mount.root).ok()?;
        Some((mount.mount_point.as_str(), relative_path))
    });
    let (mount_point, relative_path) = containing_mount.unwrap_or_else(|| {
        let mount_point = mounts.last().map_or("/sys/fs/cgroup", |mount| &mount.mount_point);
        (mount_point, Path::new(cgroup_path.trim_start_matches('/')))
    });
    relative_path.ancestors().map(|path| root.join(mount_point).join(&path.to_string_lossy())).collect()
}

/// Returns the first non-empty cpuset of the process's cgroup or its ancestors.
pub(super) fn read_cpuset(root: &Directory) -> Option<BTreeSet<usize>> {
    // The last two names are used in a hierarchy that is mounted with `noprefix`.
    let files = ["cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "effective_cpus", "cpus"];
    find_cgroup_directories(root, "cpuset")
        .iter()
        .find_map(|group| files.iter().find_map(|file| read_cpu_list(group, file).filter(|cpus| !cpus.is_empty())))
}

/// Returns the CPUs of isolated partitions, which only the root cgroup lists.
pub(super) fn read_isolated_cpus(root: &Directory) -> Option<BTreeSet<usize>> {
    read_cpu_list(find_cgroup_directories(root, "cpuset").last()?, "cpuset.cpus.isolated")
}

/// Returns the smallest CPU quota of the process's cgroup and its ancestors, as a number of CPUs.
pub(super) fn read_cpu_quota(root: &Directory) -> Option<f64> {
    let read_quota = |group: &Directory| {
        let (quota, period): (usize, usize) = match group.read_text("cpu.max") {
            Some(limit) => {
                let (quota, period) = limit.split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (group.read_number("cpu.cfs_quota_us")?, group.read_number("cpu.cfs_period_us")?),
        };
        (period > 0).then(|| quota as f64 / period as f64)
    };
    find_cgroup_directories(root, "cpu").iter().filter_map(read_quota).min_by(f64::total_cmp)
}
