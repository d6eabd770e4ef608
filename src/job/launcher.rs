//! The job's size and this process's rank according to the launcher. They are known before MPI
//! starts.

use std::time::Duration;

use crate::error::{ErrorKind, Result};

const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE";
/// The variables for size and rank. MPI's own launchers come first: inside a Slurm allocation,
/// Slurm's variables describe the launcher's daemons, not the ranks. `SLURM_NTASKS` is left out
/// because it is also set in a batch script, which may run a single process on purpose.
const VARIABLES: [(&str, &str); 3] = [
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    variable: &'static str,
}

impl Launch {
    pub fn detect(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| variable(name)?.trim().parse().ok();
        VARIABLES.into_iter().find_map(|(size, rank)| {
            Some(Self {
                size: number(size)?,
                rank: number(rank).unwrap_or(0),
                variable: size,
            })
        })
    }

    /// How long this rank waits before it exits from a stalled job. The exits are staggered because
    /// of a bug in PMIx 4.2. If ranks exit together during a fence, as in MPI's start and end, it
    /// frees the fence twice, and Open MPI's mpirun hangs or crashes. mpirun gives the other ranks
    /// one second after the first exit. Other launchers get no delay: they kill the other ranks at
    /// once, and may report that instead of our exit code.
    pub fn exit_delay(self) -> Duration {
        match self.variable {
            OPEN_MPI => Duration::from_millis(50) * (self.rank % 16) as u32,
            _ => Duration::ZERO,
        }
    }

    /// Detect the wrong launcher. Under it, MPI starts each process as a separate job and reports
    /// no error.
    pub fn check(self, mpi_size: usize, library: Option<&str>) -> Result<()> {
        // A size of 1 is accepted, because a launcher that sets none of these variables may itself
        // run inside one Slurm task.
        if self.size == mpi_size || self.size == 1 {
            return Ok(());
        }
        let Self { size, variable, .. } = self;
        Err(ErrorKind::Usage.error(
            format!(
                "the launcher started {size} processes ({variable}), but the MPI job has {mpi_size}"
            ),
            format!(
                "This build uses {}: start it with that library's mpirun or with srun --mpi=pmix. \
                 For separate one-process runs, unset {variable}.",
                library.unwrap_or("no MPI"),
            ),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &[(&str, &str)]) -> Option<(usize, usize)> {
        let lookup = |name: &str| {
            variables
                .iter()
                .find(|v| v.0 == name)
                .map(|v| v.1.to_owned())
        };
        Launch::detect(lookup).map(|launch| (launch.rank, launch.size))
    }

    #[test]
    fn mpirun_is_believed_before_the_allocation_around_it() {
        let slurm = [("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PROCID", "1")];
        let hydra = [("PMI_SIZE", "16"), ("PMI_RANK", "9")];
        assert_eq!(detect(&slurm), Some((1, 2)));
        assert_eq!(detect(&[slurm, hydra].concat()), Some((9, 16)));
        assert_eq!(
            detect(&[("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")]),
            None
        );
    }
}
