//! Finds the devices through which programs compute on a GPU.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use rustix::fs::Access;

/// Each pair is a folder, and how the names of such devices begin in it. `/dev/dri/card*` would give the screen too.
const GPU_DEVICES: [(&str, &[&str]); 4] = [
    ("/dev", &["nvidia", "kfd", "dxg"]),
    ("/dev/dri", &["renderD"]),
    ("/dev/accel", &["accel"]),
    ("/dev/nvidia-caps", &["nvidia-cap"]),
];

/// Returns those that the user can open.
pub(crate) fn gpu_devices() -> Vec<PathBuf> {
    let mut devices = Vec::new();
    for (folder, starts) in GPU_DEVICES {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let is_named =
                starts.iter().any(|start| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
            if is_named
                && entry.file_type().is_ok_and(|kind| kind.is_char_device())
                && rustix::fs::access(entry.path(), Access::READ_OK | Access::WRITE_OK).is_ok()
            {
                devices.push(entry.path());
            }
        }
    }
    devices
}
