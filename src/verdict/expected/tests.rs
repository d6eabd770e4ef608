use proptest::prelude::*;

use super::*;
use crate::record::Outcome::*;
use crate::record::{Backend, Host, HostGpu, Port, Scope};
use crate::verdict::fixtures::{cluster, size};
use crate::verdict::platforms;

fn ideal(mut record: Record) -> Option<f64> {
    annotate(&mut record, 1.0, None);
    record.benchmarks[0].ideal_gb_s()
}

fn outcome(mut record: Record) -> Outcome {
    annotate(&mut record, 1.0, None);
    judge(&record, TOLERANCE)[0].judgement.outcome
}

fn with(mut record: Record, change: impl FnOnce(&mut Record)) -> Record {
    change(&mut record);
    record
}

fn scoped(kind: ScopeKind, ranks: Vec<usize>, network_only: bool) -> impl FnOnce(&mut Record) {
    move |record| {
        record.benchmarks[0].group_size = ranks.len();
        record.benchmarks[0].scope = Some(Scope {
            kind,
            ranks,
            network_only,
        });
    }
}

fn nics(ports: usize, gbit_s: f64) -> impl FnOnce(&mut Record) {
    move |record| {
        for links in &mut record.transport.links {
            (links.ports, links.port_gbit_s) = (ports, Some(gbit_s));
        }
    }
}

#[test]
fn the_ideal_is_the_narrowest_link_of_the_shape() {
    let job = || cluster(4, 8, 1.0);
    assert_eq!(ideal(cluster(1, 8, 1.0)), Some(450.0));
    assert_eq!(ideal(job()), Some(400.0));
    assert_eq!(ideal(cluster(4, 1, 1.0)), Some(50.0));
    let node = scoped(ScopeKind::Node, (8..16).collect(), false);
    assert_eq!(ideal(with(job(), node)), Some(450.0));
    let rail = || scoped(ScopeKind::Rail, vec![1, 9, 17, 25], false);
    assert_eq!(ideal(with(job(), rail())), Some(50.0));
    let by_split = |record: &mut Record| {
        record
            .ranks
            .iter_mut()
            .for_each(|rank| rank.group = rank.rank % 8);
        record.benchmarks[0].group_size = 4;
    };
    assert_eq!(ideal(with(job(), by_split)), Some(50.0));
    // Two GPUs share a NIC: one alone has all of it.
    assert_eq!(ideal(with(with(job(), rail()), nics(4, 100.0))), Some(6.25));
    assert_eq!(ideal(with(cluster(4, 1, 1.0), nics(4, 100.0))), Some(12.5));
    // Each host sends half its ranks' data over 400 GB/s: 400 x 15 / (8 x 8).
    let all_to_all = |record: &mut Record| record.benchmarks[0].name = "alltoall".into();
    assert_eq!(ideal(with(cluster(2, 8, 1.0), all_to_all)), Some(93.75));
}

#[test]
fn multi_node_nvlink_is_one_domain_unless_it_was_switched_off() {
    let rack = || {
        with(cluster(4, 8, 1.0), |record| {
            let links = record.transport.links.iter_mut();
            links.for_each(|links| links.clique = Some("a".into()));
            record.transport.mnnvl = Some(false);
        })
    };
    assert_eq!(ideal(rack()), Some(450.0));
    let nics_only = scoped(ScopeKind::Job, (0..32).collect(), true);
    assert_eq!(ideal(with(rack(), nics_only)), Some(50.0));
}

#[test]
fn a_dead_slow_or_missing_nic_lowers_nothing_but_oversubscription_does() {
    let port = |(state, rate): (&str, f64)| Port {
        in_fabric: true,
        state: Some(state.into()),
        rate_gbit_s: Some(rate),
        ..Port::default()
    };
    let mut ports = vec![port(("ACTIVE", 400.0)); 6];
    ports.extend([("DOWN", 10.0), ("ACTIVE", 100.0)].map(port));
    let host = |at: usize| Host {
        name: format!("node{at}"),
        gpus: vec![HostGpu::default(); 8],
        ports: ports[..if at == 1 { 8 } else { 5 }].to_vec(),
        ..Host::default()
    };
    let mut record = cluster(4, 8, 1.0);
    (record.hosts, record.transport.links) = ((0..4).map(host).collect(), Vec::new());
    assert_eq!(ideal(record.clone()), Some(400.0));
    annotate(&mut record, 2.0, None);
    assert_eq!(record.benchmarks[0].ideal_gb_s(), Some(200.0));

    let mut record = with(cluster(4, 8, 1.0), nics(24, 100.0));
    record.transport.links[0].product = Some("p5.48xlarge".into());
    assert_eq!(ideal(record), Some(400.0));
}

#[test]
fn the_slowest_row_of_the_largest_size_decides() {
    assert_eq!(outcome(cluster(4, 8, 365.0)), Passed);
    assert_eq!(outcome(cluster(4, 8, 300.0)), Failed);
    let one_slow = |record: &mut Record| record.benchmarks[0].rows[3].busbw_gb_s = Some(200.0);
    assert_eq!(outcome(with(cluster(4, 8, 365.0), one_slow)), Failed);
    let wrong = |record: &mut Record| record.benchmarks[0].rows[0].wrong = Some(1);
    assert_eq!(outcome(with(cluster(4, 8, 365.0), wrong)), Failed);
    let small = |record: &mut Record| record.benchmarks[0].rows = size(64 << 20, 150.0).into();
    assert_eq!(outcome(with(cluster(4, 8, 1.0), small)), Inconclusive);
}

#[test]
fn trees_and_nvls_may_exceed_the_line_rate_but_cannot_hide_a_slow_network() {
    assert_eq!(outcome(cluster(1, 8, 480.0)), Passed);
    // 50 GB/s of NICs allow a tree 93.75.
    let two = |rate| with(cluster(2, 8, rate), nics(4, 100.0));
    let outcomes = [120.0, 78.0, 46.0, 30.0].map(|rate| outcome(two(rate)));
    assert_eq!(outcomes, [Inconclusive, Passed, Inconclusive, Failed]);
    let ring =
        |record: &mut Record| drop(record.environment.insert("NCCL_ALGO".into(), "Ring".into()));
    assert_eq!(outcome(with(two(46.0), ring)), Passed);
}

#[test]
fn without_a_basis_nothing_passes() {
    let changes: [fn(&mut Record); 5] = [
        |record| record.benchmarks[0].backend = Backend::Mpi,
        |record| record.benchmarks[0].name = "gather".into(),
        |record| record.transport.links.clear(),
        |record| record.ranks[0].device = "NVIDIA H200 NVL".into(),
        |record| record.ranks.truncate(8),
    ];
    for (at, change) in changes.into_iter().enumerate() {
        assert_eq!(
            outcome(with(cluster(4, 8, 365.0), change)),
            Inconclusive,
            "{at}"
        );
    }
}

#[test]
fn a_slow_node_is_named() {
    let mut record = with(
        cluster(4, 8, 90.0),
        scoped(ScopeKind::Node, (16..24).collect(), false),
    );
    annotate(&mut record, 1.0, None);
    let rated = &judge(&record, TOLERANCE)[0];
    assert_eq!(rated.judgement.name, "all_reduce in node2");
    assert_eq!(rated.finding(&record).unwrap().host.unwrap(), "node2");
    assert_eq!(
        record.benchmarks[0].expected.as_ref().unwrap().share,
        Some(0.2)
    );
}

#[test]
fn every_published_figure_passes_on_its_platform_and_half_of_it_does_not() {
    let mut count = 0;
    for platform in platforms::all() {
        for (figure, hosts) in platform
            .figures
            .iter()
            .filter_map(|published| Some((published, published.hosts?)))
        {
            let outcome_at = |share: f64| {
                let mut record = cluster(hosts, platform.gpus, 1.0);
                record.benchmarks[0].name = figure.collective.clone();
                record.benchmarks[0].rows = size(figure.bytes(), share * figure.busbw_gb_s).into();
                annotate(&mut record, 1.0, Some(platform));
                judge(&record, TOLERANCE)[0].judgement.outcome
            };
            assert_eq!(outcome_at(1.0), Passed, "{figure:?}");
            assert_ne!(outcome_at(0.5), Passed, "{figure:?}");
            count += 1;
        }
    }
    assert!(count > 10);
}

proptest! {
    #![proptest_config(crate::seeded(300))]
    #[test]
    fn a_slower_result_is_never_judged_better(
        hosts in 1..6usize, ranks in 1..=8usize, ports in 1..=16usize, slow in 0.01..1.0f64, fast in 0.01..1.0f64,
        name in prop::sample::select(&["all_reduce", "all_gather", "alltoall"][..]),
    ) {
        let at = |rate| {
            let record = with(cluster(hosts, ranks, rate), nics(ports, 200.0));
            with(record, |record| record.benchmarks[0].name = name.into())
        };
        let mut record = at(1.0);
        annotate(&mut record, 1.0, None);
        let Some(ideal) = record.benchmarks[0].expected.as_ref().unwrap().ideal else {
            prop_assert_eq!(hosts * ranks, 1);
            return Ok(());
        };
        prop_assert!(ideal.healthy_gb_s < ideal.busbw_gb_s && ideal.busbw_gb_s <= ideal.ceiling_gb_s * 1.000001);
        let fast = fast * ideal.ceiling_gb_s;
        prop_assert!(outcome(at(slow * fast)) <= outcome(at(fast)));
        prop_assert_eq!(outcome(at(ideal.ceiling_gb_s)), Passed);
    }
}
