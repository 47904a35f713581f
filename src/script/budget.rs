//! The memory and the time of the run on this thread. Rhai itself limits only steps and single values.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::limits::{MIB, SCRIPT_MEMORY, SCRIPT_TIME, SCRIPT_VALUE};
use crate::memory;

const STEPS_BETWEEN_LOOKS: u64 = 4;
/// Reading the processor's clock is a system call, which shorter runs are spared.
const SHORT_RUN: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub enum Exceeded {
    #[error("it takes more than {} MiB of memory", SCRIPT_MEMORY / MIB)]
    Memory,
    #[error("it takes more than {SCRIPT_TIME:?} of processor time")]
    Time,
    #[error("a value in it has more than {SCRIPT_VALUE} bytes or items")]
    Value,
}

thread_local! {
    static FIRST_BALANCE: Cell<isize> = const { Cell::new(0) };
    static START: Cell<Instant> = Cell::new(Instant::now());
static FIRST_LOOK: Cell<Option<Duration>> = const { Cell::new(None) };
}

pub fn begin() {
    FIRST_BALANCE.set(memory::balance());
    FIRST_LOOK.set(None);
    START.set(Instant::now());
}

/// A function that builds a value of many parts asks after each.
pub fn check_memory() -> Result<(), Exceeded> {
    if memory::balance().wrapping_sub(FIRST_BALANCE.get()) > SCRIPT_MEMORY as isize {
        Err(Exceeded::Memory)
    } else {
        Ok(())
    }
}

pub fn check(steps: u64) -> Result<(), Exceeded> {
    if steps.is_multiple_of(STEPS_BETWEEN_LOOKS) && START.get().elapsed() > SHORT_RUN {
        let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let first = FIRST_LOOK.get().unwrap_or(now);
        FIRST_LOOK.set(Some(first));
        if now > first + SCRIPT_TIME {
            return Err(Exceeded::Time);
        }
    }
    check_memory()
}
