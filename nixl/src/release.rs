//! Finds out which release of NIXL has loaded us.
//!
//! NIXL's interface has the version 1 however it changes, and no function gives the release. But
//! one of its libraries logs that as it starts, so the text lies in its read-only memory.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_int, c_void},
    slice,
};

use memchr::memmem;

/// The releases that `.ci/nixl` has tested. `cpp/interface.h` describes what they have in common.
const TESTED: [&str; 12] = [
    "1.0.0", "1.0.1", "1.1.0", "1.2.0", "1.3.0", "1.3.1", "1.3.2", "1.4.0", "1.4.1", "1.5.0",
    "1.5.1", "1.5.2",
];
/// NIXL's main branch keeps the first number of a series until the next series begins. So a build
/// with that of the newest series may have any later interface, unless it is from this commit.
const NEWEST_SERIES: (&str, &str) = ("1.5.0", "075b2397");

/// The strings of its log message follow one another: this, the release, a label and the commit.
const LABEL: &[u8] = b"NIXL version: \0";
/// A method of NIXL's agent has this name if its strings are those of libstdc++ for C++11.
const METHOD: &CStr =
    c"_ZN9nixlAgent18invalidateRemoteMDERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

/// What the process's NIXL libraries say of themselves.
#[derive(Default)]
struct Evidence {
    /// The release and the commit of each copy of NIXL.
    builds: Vec<(String, String)>,
    paths: Vec<CString>,
}

impl Evidence {
    fn read(&mut self, memory: &[u8]) {
        for at in memmem::find_iter(memory, LABEL) {
            let rest = &memory[at + LABEL.len()..];
            let mut strings = rest[..rest.len().min(96)]
                .split(|&byte| byte == 0)
                .filter(|string| !string.is_empty())
                .map(|string| String::from_utf8_lossy(string).into_owned());
            let release = strings.next().unwrap_or_default();
            self.builds
                .push((release, strings.nth(1).unwrap_or_default()));
        }
    }

    /// Its error says what was found.
    fn judge(&self, has_our_strings: bool) -> Result<(), String> {
        for (release, commit) in &self.builds {
            if !TESTED.contains(&&**release) {
                return Err(format!("this is NIXL {release:?}"));
            }
            if release == NEWEST_SERIES.0 && commit != NEWEST_SERIES.1 {
                return Err(format!("this NIXL is from the unknown commit {commit:?}"));
            }
        }
        match (self.builds.is_empty(), has_our_strings) {
            (true, _) => Err("this process has no NIXL library that names its release".into()),
            (_, false) => Err("this NIXL was built with another C++ library or ABI".into()),
            _ => Ok(()),
        }
    }
}

/// Reads one loaded object, if it is NIXL's.
///
/// # Safety
///
/// It is for `dl_iterate_phdr` to call, with an `Evidence` as its data.
unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
    // SAFETY: the loader describes an object that stays mapped during this call.
    let (object, evidence) = unsafe { (&*object, &mut *data.cast::<Evidence>()) };
    // SAFETY: each object has a name, which may be empty.
    let path = unsafe { CStr::from_ptr(object.dlpi_name) };
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    if !name.is_some_and(|name| name.starts_with(b"libnixl")) {
        return 0;
    }
    evidence.paths.push(path.into());
    // SAFETY: the loader gives the address and the number of the object's program headers.
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    for header in headers {
        if header.p_type == libc::PT_LOAD
            && header.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R
        {
            let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as *const u8;
            // SAFETY: the loader has mapped this segment, and nothing can write to it.
            evidence.read(unsafe { slice::from_raw_parts(start, header.p_filesz as usize) });
        }
    }
    0
}

fn has_method(path: &CString) -> bool {
    // SAFETY: this loads nothing and calls nothing, and only gives back its own reference.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return false;
        }
        let method = libc::dlsym(library, METHOD.as_ptr());
        libc::dlclose(library);
        !method.is_null()
    }
}

/// Refuses a NIXL whose interface may differ from the tested ones.
pub fn check() -> Result<(), String> {
    let mut evidence = Evidence::default();
    // SAFETY: `visit` gets the data that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut evidence).cast()) };
    evidence.judge(evidence.paths.iter().any(has_method)).map_err(|found| {
        let [oldest, .., newest] = TESTED;
        format!(
            "{found}, and GDRW knows the interface only of the releases from {oldest} to {newest}; install nixl=={newest}, or upgrade gdr-window"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(builds: &[&str], has_our_strings: bool) -> Result<(), String> {
        let mut evidence = Evidence::default();
        for build in builds {
            evidence.read(&[b"x\0", LABEL, build.as_bytes()].concat());
        }
        evidence.judge(has_our_strings)
    }

    #[test]
    fn only_a_tested_release_is_accepted() {
        // On Arm, zeros pad each string to eight bytes.
        for build in [
            "1.0.0\0",
            "\x001.5.2\0\0\0 (git: \0",
            "1.5.0\0 (git: \x00075b2397\0)",
        ] {
            assert_eq!(judge(&[build], true), Ok(()), "{build:?}");
        }
        for (builds, has_our_strings, words) in [
            (&["1.5.3\0"][..], true, "NIXL \"1.5.3\""),
            (&["1.5.20\0"], true, "NIXL \"1.5.20\""),
            (&["1.5.2\0", "0.10.1\0"], true, "NIXL \"0.10.1\""),
            (&[""], true, "NIXL \"\""),
            (
                &["1.5.0\0 (git: \x00abcdef01\0"],
                true,
                "commit \"abcdef01\"",
            ),
            (&[], true, "no NIXL library"),
            (&["1.5.2\0"], false, "another C++ library"),
        ] {
            let found = judge(builds, has_our_strings).unwrap_err();
            assert!(found.contains(words), "{found}");
        }
    }
}
