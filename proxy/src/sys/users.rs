//! The system's user database.

use std::ffi::CStr;
use std::mem::MaybeUninit;

/// It may ask a directory service, and so block.
#[expect(unsafe_code)]
pub fn user_name(uid: u32) -> Option<String> {
    let mut entry = MaybeUninit::<libc::passwd>::uninit();
    let mut strings = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: each pointer is to memory of the size that is given. On success `found` points to
    // `entry`, whose name is a C string in `strings`, and both outlive the copy.
    unsafe {
        let (buffer, size) = (strings.as_mut_ptr(), strings.len());
        libc::getpwuid_r(uid, entry.as_mut_ptr(), buffer, size, &mut found);
        let name = CStr::from_ptr(found.as_ref()?.pw_name);
        Some(name.to_string_lossy().into_owned())
    }
}
