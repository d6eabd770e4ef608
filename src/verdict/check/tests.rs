use super::*;
use crate::record::Family;
use crate::record::Suspect;
use crate::verdict::fixtures::{cluster, size};
use crate::verdict::platforms;

fn limit(bound: Bound) -> Rules {
    let limit = Limit {
        bound,
        benchmark: None,
        scope: None,
        bytes: None,
    };
    Rules {
        limits: vec![limit],
        ..Rules::default()
    }
}

fn platform(name: &str) -> Rules {
    Rules {
        platform: platforms::named(name).ok(),
        ..Rules::default()
    }
}

fn status(mut record: Record, rules: &Rules) -> Status {
    apply(&mut record, rules);
    record.status
}

#[test]
fn limits_are_exact_unless_a_tolerance_is_given() {
    let of = |rules| status(cluster(4, 8, 360.0), &rules);
    let lenient = |bound| Rules {
        tolerance: Some(0.1),
        ..limit(bound)
    };
    assert_eq!(of(limit(Bound::MinBusbw(360.0))), Status::Passed);
    assert_eq!(of(limit(Bound::MinBusbw(360.1))), Status::Failed);
    assert_eq!(of(lenient(Bound::MinBusbw(399.0))), Status::Passed);
    assert_eq!(of(lenient(Bound::MinBusbw(401.0))), Status::Failed);
    // The smallest size takes 20 us.
    assert_eq!(of(limit(Bound::MaxLatencyUs(20.1))), Status::Passed);
    assert_eq!(of(limit(Bound::MaxLatencyUs(19.9))), Status::Failed);
    assert_eq!(of(lenient(Bound::MaxLatencyUs(19.0))), Status::Passed);
}

#[test]
fn no_figure_makes_up_for_an_invalid_run() {
    type Fault = fn(&mut Record);
    let faults: [(Fault, Status); 9] = [
        (
            |record| record.benchmarks[0].rows[0].wrong = Some(1),
            Status::Failed,
        ),
        (
            |record| record.benchmarks[0].summary.as_mut().unwrap().failed_checks = 1,
            Status::Failed,
        ),
        (
            |record| record.findings.push(Finding::new(Code::WrongData, "", "")),
            Status::Failed,
        ),
        (|record| record.status = Status::Failed, Status::Failed),
        (
            |record| record.stages.push(Failed.of("scan", "")),
            Status::Failed,
        ),
        (
            |record| record.stages.push(Inconclusive.of("scan", "")),
            Status::Inconclusive,
        ),
        (
            |record| record.status = Status::Running,
            Status::Inconclusive,
        ),
        (
            |record| record.status = Status::Aborted,
            Status::Inconclusive,
        ),
        (
            |record| record.suspects.push(Suspect::default()),
            Status::Inconclusive,
        ),
    ];
    for (at, (fault, expected)) in faults.into_iter().enumerate() {
        let mut record = cluster(4, 8, 360.0);
        fault(&mut record);
        apply(&mut record, &limit(Bound::MinBusbw(1.0)));
        assert_eq!(record.status, expected, "{at}");
        assert_eq!(
            status(record, &limit(Bound::MinBusbw(2.0))),
            expected,
            "{at}, again"
        );
    }
}

#[test]
fn a_rule_that_matches_no_row_does_not_pass() {
    let changes: [fn(&mut Limit); 3] = [
        |limit| limit.benchmark = Some("allreduce".into()),
        |limit| limit.scope = Some(ScopeKind::Rail),
        |limit| limit.bytes = Some(1 << 30),
    ];
    for change in changes {
        let mut rules = limit(Bound::MinBusbw(1.0));
        rules.limits.push(rules.limits[0].clone());
        change(&mut rules.limits[1]);
        assert_eq!(status(cluster(4, 8, 360.0), &rules), Status::Inconclusive);
    }
    let mut record = cluster(4, 8, 360.0);
    record.benchmarks.push(Benchmark::new(
        "all_gather",
        Family::Collective(None),
        Backend::Nccl,
        32,
    ));
    assert_eq!(
        status(record, &limit(Bound::MinBusbw(1.0))),
        Status::Inconclusive
    );
}

#[test]
fn a_platform_takes_only_its_own_gpus_on_a_real_machine() {
    let of = |name, change: fn(&mut Record)| {
        let mut record = cluster(2, 8, 480.0);
        change(&mut record);
        status(record, &platform(name))
    };
    assert_eq!(
        of("p5", |record| record.transport.links.clear()),
        Status::Passed
    );
    assert_eq!(of("p5en", |_| {}), Status::Inconclusive);
    assert_eq!(
        of("p5", |record| record.benchmarks[0].backend = Backend::Mpi),
        Status::Failed
    );
    assert_eq!(
        of("p5", |record| record.sysroot = Some("tree".into())),
        Status::Inconclusive
    );
    // Enough for the links, but 487 is published for this size, and nothing for a smaller one.
    assert_eq!(
        of("p5", |record| record.benchmarks[0].rows =
            size(16 << 30, 400.0).into()),
        Status::Failed
    );
    assert_eq!(
        of("p5", |record| record.benchmarks[0].rows =
            size(4 << 30, 400.0).into()),
        Status::Passed
    );
}

#[test]
fn a_transport_must_have_been_seen() {
    let of = |observed, proven| {
        let mut record = cluster(2, 8, 480.0);
        record.transport.selected = Some(Wire::Roce);
        (record.transport.observed, record.transport.proven) = (observed, proven);
        status(
            record,
            &Rules {
                transport: Some(Wire::Roce),
                ..Rules::default()
            },
        )
    };
    assert_eq!(of(Some(Wire::Roce), true), Status::Passed);
    assert_eq!(of(Some(Wire::Socket), true), Status::Failed);
    assert_eq!(of(Some(Wire::Roce), false), Status::Inconclusive);
    assert_eq!(of(Some(Wire::Verbs), true), Status::Inconclusive);
    assert_eq!(of(None, false), Status::Inconclusive);
}

#[test]
fn with_no_rule_a_check_needs_a_basis_and_a_report_or_a_suite_does_not() {
    let (none, mut record) = (Rules::default(), cluster(4, 8, 100.0));
    assert_eq!(status(record.clone(), &none), Status::Failed);
    let reviewed = |mut record| {
        review(&mut record, &none);
        record.status
    };
    assert_eq!(reviewed(record.clone()), Status::Failed);
    record.benchmarks[0].backend = Backend::Mpi;
    assert_eq!(status(record.clone(), &none), Status::Inconclusive);
    assert_eq!(reviewed(record.clone()), Status::Passed);
    record.stages = vec![Passed.of("scan", ""), NotTested.of("copies", "")];
    assert_eq!(status(record, &none), Status::Passed);
}
