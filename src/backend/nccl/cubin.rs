//! The GIN kernels, built by nvcc for the NCCL that is loaded: ahead of time, or into a cache.

use std::ffi::{CStr, OsStr};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use super::Nccl;
use crate::error::{Error, ErrorKind, Result};
use crate::measure::heartbeat;

const COMPILE_TIME: Duration = Duration::from_secs(60);
const SOURCES: [(&str, &str); 2] = [
    ("gin.cu", include_str!("../../../kernels/gin.cu")),
    ("wait.cuh", include_str!("../../../kernels/wait.cuh")),
];
/// The first release with weak signals and deadlines, which unordered fabrics need.
const OLDEST_FOR_GIN: u32 = 23_100;
/// The compute capabilities of Hopper and of the two Blackwell GPUs.
const PREBUILT: [u32; 3] = [90, 100, 103];
const REMEDY: &str = "Install nvcc and this NCCL's headers (CUDA_HOME and NCCL_HOME name their folders), or set BUSBW_KERNELS to a folder made by dispatch_combine_perf --prebuild.";

impl Nccl {
    /// Returns the cubin for a GPU of this compute capability.
    pub fn gin_kernels(self, architecture: u32) -> Result<Vec<u8>> {
        let name = self.file_name(architecture);
        let prebuilt =
            folder_in("BUSBW_KERNELS").and_then(|folder| fs::read(folder.join(&name)).ok());
        if let Some(cubin) = prebuilt {
            return Ok(cubin);
        }
        let in_home = || Some(env::home_dir()?.join(".cache"));
        let cache = folder_in("XDG_CACHE_HOME")
            .or_else(in_home)
            .map(|cache| cache.join("busbw"));
        if let Some(cubin) = cache
            .as_ref()
            .and_then(|cache| fs::read(cache.join(&name)).ok())
        {
            return Ok(cubin);
        }
        let cubin = self.compile(architecture)?;
        // Without a cache, as in a read-only container, the next run compiles again.
        let _ = cache.map(|cache| write_atomically(&cache, &name, &cubin));
        Ok(cubin)
    }

    /// Returns the files that it has written.
    pub fn prebuild(self, folder: &Path) -> Result<Vec<PathBuf>> {
        let build = |architecture| {
            let (name, cubin) = (self.file_name(architecture), self.compile(architecture)?);
            write_atomically(folder, &name, &cubin).map_err(|cause| {
                let cause = format!("cannot write to {}: {cause}", folder.display());
                ErrorKind::Usage.error(cause, "Choose a folder that is writable.")
            })?;
            Ok(folder.join(name))
        };
        PREBUILT.into_iter().map(build).collect()
    }

    pub fn check_gin_release(self) -> Result<()> {
        if self.version >= OLDEST_FOR_GIN {
            return Ok(());
        }
        let cause = format!("NCCL {} is too old for GPU-initiated puts", self.version);
        Err(ErrorKind::Unsupported.error(cause, "Install NCCL 2.31 or later."))
    }

    fn file_name(self, architecture: u32) -> String {
        let mut hasher = DefaultHasher::new();
        SOURCES.hash(&mut hasher);
        format!(
            "gin-{}-sm{architecture}-{:016x}.cubin",
            self.version,
            hasher.finish()
        )
    }

    fn compile(self, architecture: u32) -> Result<Vec<u8>> {
        self.check_gin_release()?;
        let headers = self.headers()?;
        let nvcc = folder_in("CUDA_HOME").map_or("nvcc".into(), |home| home.join("bin/nvcc"));
        let run = || {
            let work = tempfile::tempdir()?;
            for (name, source) in SOURCES {
                fs::write(work.path().join(name), source)?;
            }
            let output = Command::new(&nvcc)
                .args([
                    "-std=c++17",
                    "-cubin",
                    &format!("-arch=sm_{architecture}"),
                    "-I",
                ])
                .args([&headers, &work.path().join("gin.cu")])
                .arg("-o")
                .arg(work.path().join("gin.cubin"))
                .output()?;
            if !output.status.success() {
                let stderr = String::from_utf8_lossy(&output.stderr);
                let mut lines = stderr
                    .lines()
                    .filter(|line| line.contains("error") || line.contains("fatal"));
                return Err(io::Error::other(lines.next().unwrap_or("it failed")));
            }
            fs::read(work.path().join("gin.cubin"))
        };
        heartbeat::with_allowance(COMPILE_TIME, run)
            .map_err(|cause| build_error(format!("{}: {cause}", nvcc.display())))
    }

    /// Find the headers of the loaded NCCL release. Kernels built against another release's headers
    /// would misread the device communicator.
    fn headers(self) -> Result<PathBuf> {
        let beside = self
            .path()
            .and_then(|path| Some(path.parent()?.join("../include")));
        let named = folder_in("NCCL_HOME").map(|home| home.join("include"));
        let mut folders = [named, beside, Some("/usr/include".into())]
            .into_iter()
            .flatten();
        let definition = ["#define", "NCCL_VERSION_CODE", &self.version.to_string()];
        let is_of_this_release = |folder: &PathBuf| {
            let header = fs::read_to_string(folder.join("nccl.h")).unwrap_or_default();
            header
                .lines()
                .any(|line| line.split_whitespace().eq(definition))
        };
        let missing = || {
            build_error(format!(
                "the headers of NCCL {} were not found",
                self.version
            ))
        };
        folders.find(is_of_this_release).ok_or_else(missing)
    }

    fn path(self) -> Option<PathBuf> {
        let symbol = *self.library.ncclGetVersion.as_ref().ok()?;
        // SAFETY: on success the name is a C string of the loader's, and the library stays loaded.
        unsafe {
            let mut place: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(symbol as *const _, &mut place) != 0)
                .then(|| OsStr::from_bytes(CStr::from_ptr(place.dli_fname).to_bytes()).into())
        }
    }
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Write the file atomically, because several hosts may share the folder.
fn write_atomically(folder: &Path, name: &str, cubin: &[u8]) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    fs::create_dir_all(folder)?;
    let temporary = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o644))
        .tempfile_in(folder)?;
    fs::write(&temporary, cubin)?;
    temporary.persist(folder.join(name))?;
    Ok(())
}

fn build_error(cause: String) -> Error {
    ErrorKind::Unsupported.error(format!("the GIN kernels cannot be built: {cause}"), REMEDY)
}
