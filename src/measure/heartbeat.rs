//! This process's signs of progress, which the watchdog reads. Giving one is a plain store, so
//! timed loops may.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

static HAS_MOVED: AtomicBool = AtomicBool::new(false);
static CALL: AtomicPtr<&str> = AtomicPtr::new(null_mut());
static WORK: Mutex<Work> = Mutex::new(Work {
    step: String::new(),
    allowance: Duration::ZERO,
});

struct Work {
    step: String,
    allowance: Duration,
}

fn work() -> MutexGuard<'static, Work> {
    WORK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Something has been finished. A poll that finds nothing must not call it.
#[inline(always)]
pub fn beat() {
    // Reading first keeps several measuring threads from passing the cache line around.
    if !HAS_MOVED.load(Relaxed) {
        HAS_MOVED.store(true, Relaxed);
    }
}

/// `name` completes "during ...".
pub fn step(name: impl Into<String>) {
    work().step = name.into();
    beat();
}

/// A call or a wait that is under way. The outermost is the one that is named.
pub struct Call {
    is_outermost: bool,
}

impl Call {
    #[inline(always)]
    pub fn enter(name: &'static &'static str) -> Self {
        let is_outermost = CALL.load(Relaxed).is_null();
        if is_outermost {
            CALL.store(std::ptr::from_ref(name).cast_mut(), Relaxed);
        }
        Self { is_outermost }
    }

    pub fn gpu_wait() -> Self {
        Self::enter(&"a wait for the GPU")
    }
}

impl Drop for Call {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_outermost {
            CALL.store(null_mut(), Relaxed);
        }
    }
}

/// For work that gives no sign until all of it is done, as a GPU's queue. `expected` is how long
/// that should take.
pub fn unseen<T>(expected: Duration, work_through: impl FnOnce() -> T) -> T {
    // An estimate from one operation is rough.
    let allowance = expected.saturating_mul(3);
    let add = |work: &mut Work| work.allowance = work.allowance.saturating_add(allowance);
    add(&mut work());
    let outcome = work_through();
    let mut work = work();
    work.allowance = work.allowance.saturating_sub(allowance);
    beat();
    outcome
}

/// Since it was last asked.
pub fn has_moved() -> bool {
    HAS_MOVED.swap(false, Relaxed)
}

pub fn allowance() -> Duration {
    work().allowance
}

pub fn location() -> String {
    // SAFETY: it is null, or from the static reference that `enter` was given.
    match (unsafe { CALL.load(Relaxed).as_ref() }, &work().step) {
        (Some(call), step) => format!("in {call} during {step}"),
        (None, step) => format!("during {step}"),
    }
}
