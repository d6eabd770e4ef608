//! What a library is asked to do, in terms of one rank's two buffers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub side: Side,
    /// The offset is in elements, not bytes.
    pub offset: usize,
}

impl Place {
    pub fn start_of(side: Side) -> Self {
        Self { side, offset: 0 }
    }

    pub fn plus(self, elements: usize) -> Self {
        Self {
            offset: self.offset + elements,
            ..self
        }
    }
}

/// A collective that libraries have a call for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Primitive {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

/// One call of a collective. It is in-place if it reads from the receive buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub primitive: Primitive,
    pub from: Place,
    pub to: Place,
    /// Elements for each rank.
    pub count: usize,
    pub root: usize,
}

impl Call {
    /// How many elements it may read and write.
    pub fn extents(&self, ranks: usize) -> (usize, usize) {
        use Primitive::*;
        let (one, all) = (self.count, self.count * ranks);
        match self.primitive {
            AllReduce | Reduce | Broadcast => (one, one),
            AllGather | Gather => (one, all),
            ReduceScatter | Scatter => (all, one),
            AllToAll => (all, all),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub peer: usize,
    pub place: Place,
    pub count: usize,
}

/// Each message, and whether it is a send, in the order in which nccl-tests posts them. With
/// several sends and several receives, the order is peer by peer. Otherwise the sends come first.
/// Each list keeps its own order.
pub fn posting_order<'a>(
    sends: &'a [Message],
    receives: &'a [Message],
) -> impl Iterator<Item = (&'a Message, bool)> {
    let is_by_peer = sends.len() > 1 && receives.len() > 1;
    let (mut sends, mut receives) = (sends.iter().peekable(), receives.iter().peekable());
    std::iter::from_fn(move || {
        let receive = receives.peek().filter(|_| is_by_peer);
        match sends.next_if(|send| receive.is_none_or(|receive| send.peer <= receive.peer)) {
            Some(send) => Some((send, true)),
            None => Some((receives.next()?, false)),
        }
    })
}

/// A write into a peer's buffer, after which the peer gets a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Put {
    pub peer: usize,
    pub from: Place,
    /// The place in the peer's buffer.
    pub to: Place,
    pub count: usize,
    pub context: usize,
}

/// The signal that follows a peer's put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    pub peer: usize,
    pub context: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Call(Call),
    /// All the messages are posted at once. Messages between two ranks are matched in order.
    Exchange {
        sends: Vec<Message>,
        receives: Vec<Message>,
    },
    /// Issue all the puts without waiting for the peers to be ready, and then wait for the signals.
    Puts {
        puts: Vec<Put>,
        signals: Vec<Signal>,
    },
    Copy {
        from: Place,
        to: Place,
        count: usize,
    },
}

/// How the libraries differ in the steps that they take.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// It has calls for all-to-all, gather and scatter.
    pub has_exchange_calls: bool,
    /// The most elements in one call or message.
    pub max_count: usize,
    /// A receive may overlap the memory of a send that is in progress.
    pub allows_overlap: bool,
    /// An in-place reduce-scatter leaves its result at the start, not in the rank's own block.
    pub scatters_to_start: bool,
}

impl Capabilities {
    pub const MPI: Self = Self {
        has_exchange_calls: true,
        // MPI's counts are C ints. The limit is a round number, so that the pieces of a larger call
        // stay aligned.
        max_count: (1 << 31) - (1 << 20),
        allows_overlap: false,
        scatters_to_start: true,
    };

    pub const fn nccl(has_exchange_calls: bool) -> Self {
        Self {
            has_exchange_calls,
            max_count: usize::MAX,
            allows_overlap: true,
            scatters_to_start: false,
        }
    }
}

/// How places map to bytes: elements of `width` bytes, from `shift` bytes into each buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Frame {
    pub shift: usize,
    pub width: usize,
}

impl Frame {
    pub fn shifted(self, bytes: usize) -> Self {
        Self {
            shift: self.shift + bytes,
            ..self
        }
    }

    /// Panics unless the range lies in a buffer of `buffer_bytes`. Every pointer that is given to a
    /// library is checked here.
    pub fn range(self, place: Place, count: usize, buffer_bytes: usize) -> std::ops::Range<usize> {
        let room = buffer_bytes
            .checked_sub(self.shift)
            .map(|bytes| bytes >> self.width.ilog2());
        let end = place.offset.checked_add(count);
        assert!(
            end.is_some() && end <= room,
            "{count} elements at {place:?} overrun the buffer"
        );
        let start = self.shift + place.offset * self.width;
        start..start + count * self.width
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAME: Frame = Frame { shift: 8, width: 4 };

    #[test]
    fn a_range_may_end_at_the_last_byte() {
        assert_eq!(
            FRAME.range(Place::start_of(Side::Send).plus(1), 2, 20),
            12..20
        );
    }

    #[test]
    #[should_panic(expected = "overrun")]
    fn a_range_past_the_end_is_refused() {
        FRAME.range(Place::start_of(Side::Send).plus(1), 2, 19);
    }
}
