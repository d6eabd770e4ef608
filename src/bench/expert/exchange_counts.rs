//! The number of rows that each all-to-all moves.
//!
//! A dispatch sends its counts over the network under test, so they can be damaged. Calls whose
//! lengths did not match would fail or hang. The routing never changes, so the ranks instead tell
//! each other their counts once, through the job, and every later dispatch is checked against those.

use super::layout::Team;
use super::wrong_rows::WrongRows;
use crate::error::{Error, Result};
use crate::job::Job;

/// For each member of a hop, the rows sent to it and the rows received from it.
pub type Counts = [Vec<usize>; 2];

pub struct ExchangeCounts<'a> {
    /// Virtual ranks have no job, and no all-to-all.
    job: Option<&'a Job>,
    /// By hop.
    agreed: Vec<Option<Counts>>,
    /// The counts that have differed from the agreed ones.
    pub damaged: WrongRows,
}

impl<'a> ExchangeCounts<'a> {
    pub fn new(job: Option<&'a Job>, hops: usize) -> Self {
        Self {
            job,
            agreed: vec![None; hops],
            damaged: WrongRows::default(),
        }
    }

    /// The next dispatch agrees on its counts again.
    pub fn reset(&mut self) {
        self.agreed.fill(None);
    }

    pub fn of_hop(&self, hop: usize) -> Result<&Counts> {
        let agreed = self.agreed[hop].as_ref();
        agreed.ok_or_else(|| Error::bug("rows were exchanged before their counts"))
    }

    /// Every member of the hop calls this with the counts that it has read from its memory.
    pub fn check(&mut self, hop: usize, team: &Team, capacity: usize, read: Counts) -> Result<()> {
        if self.agreed[hop].is_none() {
            self.agreed[hop] = Some(self.agree(team, capacity, &read[0])?);
        }
        let agreed = self.agreed[hop].iter().flatten();
        for ((agreed, read), direction) in agreed.zip(&read).zip(["to", "from"]) {
            for (member, (agreed, read)) in agreed.iter().zip(read).enumerate() {
                if agreed != read {
                    let rank = team.rank(member);
                    self.damaged.add(|| {
                        format!(
                            "the count of tokens {direction} rank {rank} is {read}, not {agreed}"
                        )
                    });
                }
            }
        }
        Ok(())
    }

    fn agree(&self, team: &Team, capacity: usize, sent: &[usize]) -> Result<Counts> {
        let job = self
            .job
            .ok_or_else(|| Error::bug("an all-to-all needs a job"))?;
        // Only a damaged count exceeds the capacity. The limit keeps the rows inside their region.
        let sent = Vec::from_iter(sent.iter().map(|&count| count.min(capacity)));
        let message =
            |(member, count): (usize, &usize)| (team.rank(member), count.to_le_bytes().into());
        let answers = job.exchange(&Vec::from_iter(sent.iter().enumerate().map(message)))?;
        let count = |bytes: &Vec<u8>| bytes[..].try_into().map(usize::from_le_bytes);
        let received = answers.iter().map(|bytes| count(bytes).map_err(Error::bug));
        Ok([sent, received.collect::<Result<_>>()?])
    }
}
