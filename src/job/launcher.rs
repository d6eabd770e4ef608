//! What the launcher says of the job, before and apart from MPI.

use std::time::Duration;

use crate::error::{ErrorKind, Result};

const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE";
/// Size and rank. MPI's own launchers come first: started inside a Slurm allocation, they leave
/// Slurm's variables describing their daemons. `SLURM_NTASKS` is not here because it is also set
/// for a batch script, which may rightly run a single process.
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

    /// How long this rank waits before it leaves a stalled job. When ranks leave at the same moment
    /// with a fence open, as in MPI's start and end, PMIx 4.2 frees the fence twice, and Open MPI's
    /// mpirun hangs or crashes. mpirun allows the others a second after the first has left; other
    /// launchers kill them at once, and may report that in place of our exit code.
    pub fn turn_to_leave(self) -> Duration {
        match self.variable {
            OPEN_MPI => Duration::from_millis(50) * (self.rank % 16) as u32,
            _ => Duration::ZERO,
        }
    }

    /// Under the wrong launcher, MPI makes each process a job of its own and nothing fails.
    pub fn check(self, mpi_size: usize, library: Option<&str>) -> Result<()> {
        // A launcher that sets none of these may itself run inside one Slurm task.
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
