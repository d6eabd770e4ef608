//! One rank's part in one collective: what it starts with, its steps, and what it must end with.

use super::flows::Flows;
use crate::backend::step::{Call, Capabilities, Message, Place, Primitive, Side, Step};
use crate::measure::payload::Content;

#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
    /// The count column.
    pub count: usize,
    pub width: usize,
    pub in_place: bool,
    pub capabilities: Capabilities,
    pub flows: Option<&'a Flows>,
}

/// Elements `first..first + count` of some content, at a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub place: Place,
    pub count: usize,
    pub content: Content,
    pub first: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub inputs: Vec<Region>,
    /// Each may need the one before it. With NCCL, every rank has the same number.
    pub steps: Vec<Step>,
    /// All in the receive buffer.
    pub outputs: Vec<Region>,
}

/// All-reduce or reduce.
pub fn reduction(case: &Case, primitive: Primitive) -> Schedule {
    let (from, to) = (case.source(), RECEIVE);
    let receives = primitive == Primitive::AllReduce || case.is_root();
    Schedule {
        inputs: vec![case.region(from, Content::Contribution(case.rank))],
        steps: case.calls(primitive, from, to, case.root).collect(),
        outputs: Vec::from_iter(receives.then(|| case.region(to, Content::Reduction))),
    }
}

pub fn broadcast(case: &Case) -> Schedule {
    let (from, data) = (case.source(), Content::Block(case.root));
    Schedule {
        inputs: Vec::from_iter(case.is_root().then(|| case.region(from, data))),
        steps: case
            .calls(Primitive::Broadcast, from, RECEIVE, case.root)
            .collect(),
        outputs: vec![case.region(RECEIVE, data)],
    }
}

pub fn reduce_scatter(case: &Case) -> Schedule {
    let (from, whole) = (case.source(), case.fits_one_call());
    let to = match case.in_place && !(whole && case.capabilities.scatters_to_start) {
        true => case.block(RECEIVE, case.rank),
        false => RECEIVE,
    };
    let reduce_for = |root| case.calls(Primitive::Reduce, case.block(from, root), to, root);
    Schedule {
        inputs: vec![Region {
            count: case.count * case.ranks,
            ..case.region(from, Content::Contribution(case.rank))
        }],
        steps: match whole {
            true => case.calls(Primitive::ReduceScatter, from, to, 0).collect(),
            false => (0..case.ranks).flat_map(reduce_for).collect(),
        },
        outputs: vec![Region {
            first: case.rank * case.count,
            ..case.region(to, Content::Reduction)
        }],
    }
}

/// All-gather or gather.
pub fn gather(case: &Case, primitive: Primitive) -> Schedule {
    let from = case.own_block(Side::Send);
    let receivers = match primitive {
        Primitive::AllGather => 0..case.ranks,
        _ => case.root..case.root + 1,
    };
    let senders = 0..if receivers.contains(&case.rank) {
        case.ranks
    } else {
        0
    };
    let arrivals: Vec<_> = senders
        .map(|peer| case.message(peer, case.block(RECEIVE, peer)))
        .collect();
    let departures = receivers.map(|peer| case.message(peer, from)).collect();
    Schedule {
        inputs: vec![case.region(from, Content::Block(case.rank))],
        outputs: regions(&arrivals, Content::Block),
        steps: case.call_or_exchange(primitive, (from, RECEIVE), departures, arrivals),
    }
}

pub fn scatter(case: &Case) -> Schedule {
    let (from, to) = (case.source(), case.own_block(Side::Receive));
    let receivers = 0..if case.is_root() { case.ranks } else { 0 };
    let departures: Vec<_> = receivers
        .map(|peer| case.message(peer, case.block(from, peer)))
        .collect();
    let arrivals = vec![case.message(case.root, to)];
    Schedule {
        inputs: regions(&departures, Content::Block),
        outputs: vec![case.region(to, Content::Block(case.rank))],
        steps: case.call_or_exchange(Primitive::Scatter, (from, to), departures, arrivals),
    }
}

/// Even, or as the case's flows say.
pub fn all_to_all(case: &Case) -> Schedule {
    let Case {
        rank, ranks, width, ..
    } = *case;
    let count = |from, to| match case.flows {
        Some(flows) => flows.bytes(from, to, ranks, case.count * ranks * width) / width,
        None => case.count,
    };
    let packed = |mut place: Place, count: &dyn Fn(usize) -> usize| {
        let messages = (0..ranks).map(|peer| {
            let message = Message {
                peer,
                place,
                count: count(peer),
            };
            place = place.plus(message.count);
            message
        });
        messages
            .filter(|message| message.count > 0)
            .collect::<Vec<_>>()
    };
    let from = case.overlapping_source();
    let departures = packed(from, &|peer| count(rank, peer));
    let arrivals = packed(RECEIVE, &|peer| count(peer, rank));
    Schedule {
        inputs: regions(&departures, |peer| Content::Block(rank * ranks + peer)),
        outputs: regions(&arrivals, |peer| Content::Block(peer * ranks + rank)),
        steps: match case.flows {
            Some(_) => vec![case.exchange(departures, arrivals)],
            None => {
                case.call_or_exchange(Primitive::AllToAll, (from, RECEIVE), departures, arrivals)
            }
        },
    }
}

/// To the next rank, from the one before.
pub fn ring(case: &Case) -> Schedule {
    let Case { rank, ranks, .. } = *case;
    let departure = case.message((rank + 1) % ranks, case.overlapping_source());
    let arrival = case.message((rank + ranks - 1) % ranks, RECEIVE);
    Schedule {
        inputs: regions(&[departure], |_| Content::Block(rank)),
        outputs: regions(&[arrival], Content::Block),
        steps: vec![case.exchange(vec![departure], vec![arrival])],
    }
}

/// An all-gather in which pairs of ranks swap all that they have, doubling it each time.
pub fn hypercube(case: &Case) -> Schedule {
    let own = Step::Copy {
        from: case.own_block(Side::Send),
        to: case.block(RECEIVE, case.rank),
        count: case.count,
    };
    let swap = |dimension: u32| {
        let blocks = 1 << dimension;
        let holding = |rank: usize| Message {
            peer: case.rank ^ blocks,
            place: case.block(RECEIVE, rank / blocks * blocks),
            count: case.count * blocks,
        };
        case.exchange(vec![holding(case.rank)], vec![holding(case.rank ^ blocks)])
    };
    let swaps = (0..case.ranks.ilog2()).map(swap);
    Schedule {
        steps: (!case.in_place)
            .then_some(own)
            .into_iter()
            .chain(swaps)
            .collect(),
        ..gather(case, Primitive::AllGather)
    }
}

pub const RECEIVE: Place = Place {
    side: Side::Receive,
    offset: 0,
};

fn regions(messages: &[Message], content_for_peer: impl Fn(usize) -> Content) -> Vec<Region> {
    let region = |&Message { peer, place, count }: &Message| Region {
        place,
        count,
        content: content_for_peer(peer),
        first: 0,
    };
    messages.iter().map(region).collect()
}

impl Case<'_> {
    pub fn is_root(&self) -> bool {
        self.rank == self.root
    }

    pub fn source(&self) -> Place {
        if self.in_place {
            RECEIVE
        } else {
            Place::start_of(Side::Send)
        }
    }

    /// For collectives that have no in-place form. Where overlap is forbidden, the in-place columns
    /// repeat the out-of-place transfer.
    fn overlapping_source(&self) -> Place {
        if self.capabilities.allows_overlap {
            self.source()
        } else {
            Place::start_of(Side::Send)
        }
    }

    pub fn block(&self, start: Place, rank: usize) -> Place {
        start.plus(rank * self.count)
    }

    /// The small end of a gather or scatter, which in place lies inside the large one.
    pub fn own_block(&self, side: Side) -> Place {
        if self.in_place {
            self.block(RECEIVE, self.rank)
        } else {
            Place::start_of(side)
        }
    }

    fn region(&self, place: Place, content: Content) -> Region {
        Region {
            place,
            count: self.count,
            content,
            first: 0,
        }
    }

    fn message(&self, peer: usize, place: Place) -> Message {
        Message {
            peer,
            place,
            count: self.count,
        }
    }

    /// Libraries add up the ranks' counts in the same integer type.
    fn fits_one_call(&self) -> bool {
        self.count * self.ranks <= self.capabilities.max_count
    }

    /// Offsets and counts of the parts that the library takes at once. Nothing is one empty part.
    fn parts(&self, count: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let most = self.capabilities.max_count;
        (0..count.max(1))
            .step_by(most)
            .map(move |offset| (offset, most.min(count - offset)))
    }

    fn calls(
        &self,
        primitive: Primitive,
        from: Place,
        to: Place,
        root: usize,
    ) -> impl Iterator<Item = Step> + use<> {
        self.parts(self.count).map(move |(offset, count)| {
            let (from, to) = (from.plus(offset), to.plus(offset));
            Step::Call(Call {
                primitive,
                from,
                to,
                count,
                root,
            })
        })
    }

    fn call_or_exchange(
        &self,
        primitive: Primitive,
        (from, to): (Place, Place),
        mut sends: Vec<Message>,
        mut receives: Vec<Message>,
    ) -> Vec<Step> {
        let has_call = self.capabilities.has_exchange_calls || primitive == Primitive::AllGather;
        if has_call && self.fits_one_call() {
            return self.calls(primitive, from, to, self.root).collect();
        }
        if from.side == Side::Receive {
            // This rank's own block is where it belongs already.
            sends.retain(|message| message.peer != self.rank);
            receives.retain(|message| message.peer != self.rank);
        }
        vec![self.exchange(sends, receives)]
    }

    fn exchange(&self, sends: Vec<Message>, receives: Vec<Message>) -> Step {
        let in_parts = |messages: Vec<Message>| {
            let parts = |whole: Message| {
                self.parts(whole.count).map(move |(offset, count)| Message {
                    place: whole.place.plus(offset),
                    count,
                    ..whole
                })
            };
            messages.into_iter().flat_map(parts).collect()
        };
        Step::Exchange {
            sends: in_parts(sends),
            receives: in_parts(receives),
        }
    }
}

#[cfg(test)]
mod tests;
