//! Every schedule, carried out symbolically for all ranks at once.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::bench::collective::catalogue::COLLECTIVES;

/// Which element of which content a cell holds.
type Cell = Option<(Content, usize)>;

#[derive(Clone)]
struct Buffers([Vec<Cell>; 2]);

impl Buffers {
    fn at(&mut self, place: Place, count: usize) -> &mut [Cell] {
        &mut self.0[place.side as usize][place.offset..][..count]
    }
}

fn cells(region: &Region) -> Vec<Cell> {
    (region.first..region.first + region.count)
        .map(|i| Some((region.content, i)))
        .collect()
}

/// What `calls[rank]` delivers, by the definition of its primitive.
fn delivered(calls: &[Call], rank: usize, before: &mut [Buffers]) -> Vec<Cell> {
    use Primitive::*;
    let Call {
        primitive,
        count,
        root,
        ..
    } = calls[rank];
    let ranks = 0..calls.len();
    let mut block = |peer: usize, n| {
        before[peer]
            .at(calls[peer].from.plus(n * count), count)
            .to_vec()
    };
    match primitive {
        Reduce | Gather if rank != root => Vec::new(),
        Broadcast => block(root, 0),
        Scatter => block(root, rank),
        AllGather | Gather => ranks.flat_map(|peer| block(peer, 0)).collect(),
        AllToAll => ranks.flat_map(|peer| block(peer, rank)).collect(),
        AllReduce | Reduce | ReduceScatter => {
            let n = if primitive == ReduceScatter { rank } else { 0 };
            let terms: Vec<_> = ranks.clone().map(|peer| block(peer, n)).collect();
            let reduce = |i: usize| {
                let index = terms[0][i]?.1;
                let is_term =
                    |peer: usize| terms[peer][i] == Some((Content::Contribution(peer), index));
                ranks
                    .clone()
                    .all(is_term)
                    .then_some((Content::Reduction, index))
            };
            (0..count).map(reduce).collect()
        }
    }
}

fn run_step(steps: &[&Step], buffers: &mut [Buffers], capabilities: Capabilities) {
    let mut before = buffers.to_vec();
    let as_call = |step: &&Step| {
        if let Step::Call(call) = step {
            Some(*call)
        } else {
            None
        }
    };
    let calls: Vec<Call> = steps.iter().filter_map(as_call).collect();
    for (rank, step) in steps.iter().enumerate() {
        let mut write =
            |place, data: &[Cell]| buffers[rank].at(place, data.len()).copy_from_slice(data);
        match **step {
            Step::Copy { from, to, count } => write(to, before[rank].at(from, count)),
            Step::Call(call) => {
                let (read, written) = call.extents(steps.len());
                assert!(read.max(written) <= capabilities.max_count);
                assert_eq!((call.count, call.root), (calls[0].count, calls[0].root));
                write(call.to, &delivered(&calls, rank, &mut before));
            }
            Step::Puts { ref signals, .. } => {
                let mut sent = Vec::new();
                for (peer, step) in steps.iter().enumerate() {
                    let Step::Puts { puts, .. } = step else {
                        panic!("{step:?}")
                    };
                    for put in puts.iter().filter(|put| put.peer == rank) {
                        assert!(put.count > 0);
                        write(put.to, before[peer].at(put.from, put.count));
                        sent.push((peer, put.context));
                    }
                }
                // A missing signal would end the step early, and an extra one would hang it.
                let awaited = signals.iter().map(|signal| (signal.peer, signal.context));
                assert_eq!(Vec::from_iter(awaited), sent);
            }
            Step::Exchange { ref receives, .. } => {
                for (peer, step) in steps.iter().enumerate() {
                    let Step::Exchange { sends, .. } = step else {
                        panic!("{step:?}")
                    };
                    let sent: Vec<_> = sends.iter().filter(|m| m.peer == rank).collect();
                    let awaited: Vec<_> = receives.iter().filter(|m| m.peer == peer).collect();
                    assert_eq!(sent.len(), awaited.len());
                    for (sent, awaited) in sent.into_iter().zip(awaited) {
                        assert!(
                            sent.count == awaited.count && sent.count <= capabilities.max_count
                        );
                        assert!(
                            capabilities.allows_overlap
                                || peer != rank
                                || sent.place != awaited.place
                        );
                        write(awaited.place, before[peer].at(sent.place, sent.count));
                    }
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(400))]
    #[test]
    fn steps_turn_inputs_into_outputs_within_the_size_and_the_count_limit(
        ranks in 1..10usize,
        root in 0..10usize,
        size in 0..1500usize,
        width in select(vec![2, 4, 8]),
        in_place: bool,
        spread in 0.0..=1.0,
        rma_contexts in proptest::option::of(1..5usize),
        capabilities in select(vec![
            Capabilities::MPI,
            Capabilities { max_count: 7, ..Capabilities::MPI },
            Capabilities { max_count: 100, ..Capabilities::MPI },
            Capabilities::nccl(true),
            Capabilities::nccl(false),
        ]),
    ) {
        // Only NCCL has puts.
        let rma_contexts = rma_contexts.filter(|_| capabilities.allows_overlap);
        for collective in &COLLECTIVES {
            let ranks = if collective.needs_power_of_two { 1 << ranks.ilog2() } else { ranks };
            let flows = collective.has_uneven_flows().then_some(Flows::Generated { spread });
            let even = collective.operation_size(size, width, ranks);
            let operation_size = flows.as_ref().map_or(even, |flows| flows.operation_size(even, ranks));
            prop_assert!(operation_size.bytes <= size);
            let (root, count, flows) = (root % ranks, operation_size.count, flows.as_ref());
            let params = |rank| RankParams { rank, ranks, root, count, width, in_place, capabilities, flows };
            let schedules: Vec<_> = (0..ranks).map(|rank| collective.schedule_of(&params(rank), rma_contexts)).collect();

            let empty = vec![None; operation_size.bytes / width];
            let mut buffers = vec![Buffers([empty.clone(), empty]); ranks];
            for (schedule, buffers) in schedules.iter().zip(&mut buffers) {
                prop_assert_eq!(schedule.steps.len(), schedules[0].steps.len());
                for input in &schedule.inputs {
                    buffers.at(input.place, input.count).copy_from_slice(&cells(input));
                }
            }
            for step in 0..schedules[0].steps.len() {
                let steps: Vec<_> = schedules.iter().map(|schedule| &schedule.steps[step]).collect();
                run_step(&steps, &mut buffers, capabilities);
            }

            let mut checked = 0;
            for (schedule, buffers) in schedules.iter().zip(&mut buffers) {
                for output in &schedule.outputs {
                    prop_assert_eq!(output.place.side, Side::Receive);
                    prop_assert_eq!(&*buffers.at(output.place, output.count), cells(output), "{}", collective.name);
                    checked += output.count * width;
                }
            }
            let copies = match collective.name {
                "reduce" | "gather" | "scatter" | "reduce_scatter" => 1,
                _ => ranks,
            };
            prop_assert_eq!(checked, copies * operation_size.bytes, "{}", collective.name);
        }
    }
}
