//! The schedule of a scan: every pair of nodes meets in exactly one round.

/// In a round each node has one partner, or with an odd number of nodes one rests.
pub fn rounds(nodes: usize) -> usize {
    nodes.next_multiple_of(2) - 1
}

/// The circle method: the last seat stays, and the others move round it.
pub fn pairs(nodes: usize, round: usize) -> impl Iterator<Item = (usize, usize)> {
    let circle = rounds(nodes);
    let seats = (0..circle.div_ceil(2)).map(move |seat| {
        (
            (round + seat) % circle,
            if seat == 0 {
                circle
            } else {
                (round + circle - seat) % circle
            },
        )
    });
    seats.filter(move |&(_, partner)| partner < nodes)
}
