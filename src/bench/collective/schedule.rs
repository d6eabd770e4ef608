//! One rank's part in one collective: what it starts with, its steps, and what it must end with.

use super::flows::Flows;
use crate::backend::step::{Call, Capabilities, Message, Place, Primitive, Side, Step};
use crate::measure::payload::Content;

#[derive(Clone, Copy, Debug)]
pub struct RankParams<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
    /// The number of elements, as shown in the count column.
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
    /// Each step may depend on the one before it. With NCCL, every rank has the same number of
    /// steps.
    pub steps: Vec<Step>,
    /// All outputs are in the receive buffer.
    pub outputs: Vec<Region>,
}

/// All-reduce or reduce.
pub fn reduction(params: &RankParams, primitive: Primitive) -> Schedule {
    let (from, to) = (params.source(), RECEIVE);
    let receives = primitive == Primitive::AllReduce || params.is_root();
    Schedule {
        inputs: vec![params.region(from, Content::Contribution(params.rank))],
        steps: params.calls(primitive, from, to, params.root).collect(),
        outputs: Vec::from_iter(receives.then(|| params.region(to, Content::Reduction))),
    }
}

pub fn broadcast(params: &RankParams) -> Schedule {
    let (from, data) = (params.source(), Content::Block(params.root));
    Schedule {
        inputs: Vec::from_iter(params.is_root().then(|| params.region(from, data))),
        steps: params
            .calls(Primitive::Broadcast, from, RECEIVE, params.root)
            .collect(),
        outputs: vec![params.region(RECEIVE, data)],
    }
}

pub fn reduce_scatter(params: &RankParams) -> Schedule {
    let (from, whole) = (params.source(), params.fits_one_call());
    let to = match params.in_place && !(whole && params.capabilities.scatters_to_start) {
        true => params.block(RECEIVE, params.rank),
        false => RECEIVE,
    };
    let reduce_for = |root| params.calls(Primitive::Reduce, params.block(from, root), to, root);
    Schedule {
        inputs: vec![Region {
            count: params.count * params.ranks,
            ..params.region(from, Content::Contribution(params.rank))
        }],
        steps: match whole {
            true => params
                .calls(Primitive::ReduceScatter, from, to, 0)
                .collect(),
            false => (0..params.ranks).flat_map(reduce_for).collect(),
        },
        outputs: vec![Region {
            first: params.rank * params.count,
            ..params.region(to, Content::Reduction)
        }],
    }
}

/// All-gather or gather.
pub fn gather(params: &RankParams, primitive: Primitive) -> Schedule {
    let from = params.own_block(Side::Send);
    let receivers = match primitive {
        Primitive::AllGather => 0..params.ranks,
        _ => params.root..params.root + 1,
    };
    let senders = 0..if receivers.contains(&params.rank) {
        params.ranks
    } else {
        0
    };
    let receives: Vec<_> = senders
        .map(|peer| params.message(peer, params.block(RECEIVE, peer)))
        .collect();
    let sends = receivers.map(|peer| params.message(peer, from)).collect();
    Schedule {
        inputs: vec![params.region(from, Content::Block(params.rank))],
        outputs: regions(&receives, Content::Block),
        steps: params.call_or_exchange(primitive, (from, RECEIVE), sends, receives),
    }
}

pub fn scatter(params: &RankParams) -> Schedule {
    let (from, to) = (params.source(), params.own_block(Side::Receive));
    let receivers = 0..if params.is_root() { params.ranks } else { 0 };
    let sends: Vec<_> = receivers
        .map(|peer| params.message(peer, params.block(from, peer)))
        .collect();
    let receives = vec![params.message(params.root, to)];
    Schedule {
        inputs: regions(&sends, Content::Block),
        outputs: vec![params.region(to, Content::Block(params.rank))],
        steps: params.call_or_exchange(Primitive::Scatter, (from, to), sends, receives),
    }
}

/// Every peer gets the same count, unless `params.flows` gives the counts.
pub fn all_to_all(params: &RankParams) -> Schedule {
    let RankParams {
        rank, ranks, width, ..
    } = *params;
    let count = |from, to| match params.flows {
        Some(flows) => flows.bytes(from, to, ranks, params.count * ranks * width) / width,
        None => params.count,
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
    let from = params.overlapping_source();
    let sends = packed(from, &|peer| count(rank, peer));
    let receives = packed(RECEIVE, &|peer| count(peer, rank));
    Schedule {
        inputs: regions(&sends, |peer| Content::Block(rank * ranks + peer)),
        outputs: regions(&receives, |peer| Content::Block(peer * ranks + rank)),
        steps: match params.flows {
            Some(_) => vec![params.exchange(sends, receives)],
            None => params.call_or_exchange(Primitive::AllToAll, (from, RECEIVE), sends, receives),
        },
    }
}

/// Each rank sends to the next rank and receives from the previous one.
pub fn ring(params: &RankParams) -> Schedule {
    let RankParams { rank, ranks, .. } = *params;
    let send = params.message((rank + 1) % ranks, params.overlapping_source());
    let receive = params.message((rank + ranks - 1) % ranks, RECEIVE);
    Schedule {
        inputs: regions(&[send], |_| Content::Block(rank)),
        outputs: regions(&[receive], Content::Block),
        steps: vec![params.exchange(vec![send], vec![receive])],
    }
}

/// An all-gather in which pairs of ranks swap all that they have, doubling it each time.
pub fn hypercube(params: &RankParams) -> Schedule {
    let local_copy = Step::Copy {
        from: params.own_block(Side::Send),
        to: params.block(RECEIVE, params.rank),
        count: params.count,
    };
    let swap = |dimension: u32| {
        let blocks = 1 << dimension;
        let holding = |rank: usize| Message {
            peer: params.rank ^ blocks,
            place: params.block(RECEIVE, rank / blocks * blocks),
            count: params.count * blocks,
        };
        params.exchange(
            vec![holding(params.rank)],
            vec![holding(params.rank ^ blocks)],
        )
    };
    let swaps = (0..params.ranks.ilog2()).map(swap);
    Schedule {
        steps: (!params.in_place)
            .then_some(local_copy)
            .into_iter()
            .chain(swaps)
            .collect(),
        ..gather(params, Primitive::AllGather)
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

impl RankParams<'_> {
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

    /// The one-block buffer of a gather or scatter. In place, it lies inside the large buffer.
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

    /// Libraries add up the ranks' counts in the integer type of one count, so the total must fit
    /// too.
    fn fits_one_call(&self) -> bool {
        self.count * self.ranks <= self.capabilities.max_count
    }

    /// Splits `count` into parts that each fit in one library call, and returns their offsets and
    /// counts. A count of 0 gives one empty part.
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
