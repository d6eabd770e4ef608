//! `-H`: a collective as one-sided puts, each with a signal that its receiver waits for.
//!
//! Puts are ordered and spread over contexts as in nccl-tests.

use super::schedule::{RECEIVE, RankParams};
use crate::backend::step::{Place, Put, Side, Signal, Step};

/// A rank's step, given the number of contexts.
pub type Puts = fn(&RankParams, usize) -> Step;

pub fn all_gather(params: &RankParams, contexts: usize) -> Step {
    let (from, to) = (
        params.own_block(Side::Send),
        params.block(RECEIVE, params.rank),
    );
    let puts = peers_starting_here(params).map(|peer| (peer, from, to));
    step(params, contexts, puts, 0..params.ranks)
}

pub fn all_to_all(params: &RankParams, contexts: usize) -> Step {
    let to = params.block(RECEIVE, params.rank);
    let puts =
        peers_starting_here(params).map(|peer| (peer, params.block(params.source(), peer), to));
    step(params, contexts, puts, 0..params.ranks)
}

pub fn broadcast(params: &RankParams, contexts: usize) -> Step {
    let puts = peers_if_root(params).map(|peer| (peer, params.source(), RECEIVE));
    step(params, contexts, puts, [params.root])
}

pub fn gather(params: &RankParams, contexts: usize) -> Step {
    let (from, to) = (
        params.own_block(Side::Send),
        params.block(RECEIVE, params.rank),
    );
    step(
        params,
        contexts,
        [(params.root, from, to)],
        peers_if_root(params),
    )
}

pub fn scatter(params: &RankParams, contexts: usize) -> Step {
    let put = |rank| {
        let to = RankParams { rank, ..*params }.own_block(Side::Receive);
        (rank, params.block(params.source(), rank), to)
    };
    step(
        params,
        contexts,
        peers_if_root(params).map(put),
        [params.root],
    )
}

/// There is only one message, so it is cut into a part for each context.
pub fn ring(params: &RankParams, contexts: usize) -> Step {
    let RankParams {
        rank, ranks, count, ..
    } = *params;
    let start = |context: usize| context * (count / contexts) + context.min(count % contexts);
    let used = 0..contexts.min(count);
    let put = |context| Put {
        peer: (rank + 1) % ranks,
        from: params.source().plus(start(context)),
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

/// All ranks, starting from this one, so that the ranks do not all start with the same peer.
fn peers_starting_here(params: &RankParams) -> impl Iterator<Item = usize> {
    (params.rank..params.ranks).chain(0..params.rank)
}

fn peers_if_root(params: &RankParams) -> impl Iterator<Item = usize> {
    0..if params.is_root() { params.ranks } else { 0 }
}

/// Each put is a peer, a source and a destination.
fn step(
    params: &RankParams,
    contexts: usize,
    puts: impl IntoIterator<Item = (usize, Place, Place)>,
    senders: impl IntoIterator<Item = usize>,
) -> Step {
    // In place, a rank's own block is where it belongs already.
    let moves = |peer| params.count > 0 && !(params.in_place && peer == params.rank);
    let context = |peer| (params.rank + peer) % contexts;
    let put = |(peer, from, to)| Put {
        peer,
        from,
        to,
        count: params.count,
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
