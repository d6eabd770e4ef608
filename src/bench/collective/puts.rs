//! `-H`: a collective as one-sided puts, each with a signal that its receiver waits for.
//!
//! Puts are ordered and spread over contexts as in nccl-tests.

use super::schedule::{Case, RECEIVE};
use crate::backend::step::{Place, Put, Side, Signal, Step};

/// A rank's step, given the number of contexts.
pub type Puts = fn(&Case, usize) -> Step;

pub fn all_gather(case: &Case, contexts: usize) -> Step {
    let (from, to) = (case.own_block(Side::Send), case.block(RECEIVE, case.rank));
    let puts = all_from_here(case).map(|peer| (peer, from, to));
    step(case, contexts, puts, 0..case.ranks)
}

pub fn all_to_all(case: &Case, contexts: usize) -> Step {
    let to = case.block(RECEIVE, case.rank);
    let puts = all_from_here(case).map(|peer| (peer, case.block(case.source(), peer), to));
    step(case, contexts, puts, 0..case.ranks)
}

pub fn broadcast(case: &Case, contexts: usize) -> Step {
    let puts = all_if_root(case).map(|peer| (peer, case.source(), RECEIVE));
    step(case, contexts, puts, [case.root])
}

pub fn gather(case: &Case, contexts: usize) -> Step {
    let (from, to) = (case.own_block(Side::Send), case.block(RECEIVE, case.rank));
    step(case, contexts, [(case.root, from, to)], all_if_root(case))
}

pub fn scatter(case: &Case, contexts: usize) -> Step {
    let put = |rank| {
        let to = Case { rank, ..*case }.own_block(Side::Receive);
        (rank, case.block(case.source(), rank), to)
    };
    step(case, contexts, all_if_root(case).map(put), [case.root])
}

/// There is only one message, so it is cut into a part for each context.
pub fn ring(case: &Case, contexts: usize) -> Step {
    let Case {
        rank, ranks, count, ..
    } = *case;
    let start = |context: usize| context * (count / contexts) + context.min(count % contexts);
    let used = 0..contexts.min(count);
    let put = |context| Put {
        peer: (rank + 1) % ranks,
        from: case.source().plus(start(context)),
        to: RECEIVE.plus(start(context)),
        count: start(context + 1) - start(context),
        context,
    };
    let peer = (rank + ranks - 1) % ranks;
    Step::Puts {
        puts: used.clone().map(put).collect(),
        signals: used.map(|context| Signal { peer, context }).collect(),
    }
}

/// So that ranks do not all start with the same peer.
fn all_from_here(case: &Case) -> impl Iterator<Item = usize> {
    (case.rank..case.ranks).chain(0..case.rank)
}

fn all_if_root(case: &Case) -> impl Iterator<Item = usize> {
    0..if case.is_root() { case.ranks } else { 0 }
}

/// Each put is a peer, a source and a destination.
fn step(
    case: &Case,
    contexts: usize,
    puts: impl IntoIterator<Item = (usize, Place, Place)>,
    senders: impl IntoIterator<Item = usize>,
) -> Step {
    // In place, a rank's own block is where it belongs already.
    let moves = |peer| case.count > 0 && !(case.in_place && peer == case.rank);
    let context = |peer| (case.rank + peer) % contexts;
    let put = |(peer, from, to)| Put {
        peer,
        from,
        to,
        count: case.count,
        context: context(peer),
    };
    let signal = |peer| Signal {
        peer,
        context: context(peer),
    };
    Step::Puts {
        puts: Vec::from_iter(puts.into_iter().map(put).filter(|put| moves(put.peer))),
        signals: Vec::from_iter(senders.into_iter().filter(|&peer| moves(peer)).map(signal)),
    }
}
