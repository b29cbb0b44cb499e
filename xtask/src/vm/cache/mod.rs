//! The files that a guest boots from, made from Debian's packages on first use.
//!
//! An entry is named after a checksum of its recipe, so checkouts of different ages
//! can share one cache. It is built under a lock and renamed into place, so one that exists is whole.

mod apt;
mod kernel;
mod root;

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

pub use kernel::KernelFiles;
pub use root::Root;

fn directory() -> Result<PathBuf> {
    let set = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let directory = match set("MLX5_VM_CACHE") {
        Some(directory) => directory,
        None => set("XDG_CACHE_HOME")
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("no home directory: set MLX5_VM_CACHE to a directory for the guest's files")?
            .join("mlx5-direct-vm"),
    };
    Ok(path::absolute(directory)?)
}

/// Returns the entry's directory, after `build(output, scratch)` has filled it if need be.
fn entry(
    name: &str,
    recipe: &[&str],
    build: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<PathBuf> {
    entry_in(&directory()?, name, recipe, build)
}

fn entry_in(
    cache: &Path,
    name: &str,
    recipe: &[&str],
    build: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let checksum = crc32fast::hash(recipe.join("\n").as_bytes());
    let finished = cache.join(format!("{name}-{checksum:08x}"));
    if finished.exists() {
        return Ok(finished);
    }
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        eprintln!("vm: waiting for another process that is building {name}");
    }
    lock.lock()?;
    if finished.exists() {
        return Ok(finished);
    }

    eprintln!("vm: building {}, once", finished.display());
    let partial = cache.join(format!("{name}.partial"));
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    let (output, scratch) = (partial.join("output"), partial.join("scratch"));
    fs::create_dir_all(&output)?;
    fs::create_dir_all(&scratch)?;
    build(&output, &scratch).with_context(|| format!("cannot build the guest's {name}"))?;
    nix::unistd::syncfs(&lock)?;
    fs::rename(&output, &finished)?;
    fs::remove_dir_all(&partial)?;
    Ok(finished)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use anyhow::bail;

    use super::*;

    #[test]
    fn a_failed_build_leaves_nothing_in_the_next_one() -> Result<()> {
        let cache = tempfile::tempdir()?;
        let failed = entry_in(cache.path(), "x", &[], |output, _| {
            fs::write(output.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(failed.is_err());
        let built = entry_in(cache.path(), "x", &[], |output, _| {
            Ok(fs::write(output.join("whole"), "")?)
        })?;
        assert!(built.join("whole").exists() && !built.join("half").exists());
        Ok(())
    }

    #[test]
    fn each_recipe_is_built_once_however_many_ask() -> Result<()> {
        let cache = tempfile::tempdir()?;
        let builds = AtomicU32::new(0);
        let build = |_: &Path, _: &Path| {
            builds.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        thread::scope(|scope| {
            for recipe in ["old", "new"].repeat(4) {
                let cache = cache.path();
                scope.spawn(move || entry_in(cache, "x", &[recipe], build).unwrap());
            }
        });
        assert_eq!(builds.into_inner(), 2);
        Ok(())
    }
}
