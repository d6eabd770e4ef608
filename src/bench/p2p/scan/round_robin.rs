//! The schedule of a scan: every pair of nodes meets in exactly one round.

/// In a round, each node has one partner. With an odd number of nodes, one node is idle.
pub fn rounds(nodes: usize) -> usize {
    nodes.next_multiple_of(2) - 1
}

/// This is the circle method of round-robin scheduling: the last node stays fixed, and the others
/// rotate.
pub fn pairs(nodes: usize, round: usize) -> impl Iterator<Item = (usize, usize)> {
    let circle = rounds(nodes);
    let pairs = (0..circle.div_ceil(2)).map(move |position| {
        (
            (round + position) % circle,
            if position == 0 {
                circle
            } else {
                (round + circle - position) % circle
            },
        )
    });
    pairs.filter(move |&(_, partner)| partner < nodes)
}
