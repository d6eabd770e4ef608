use super::*;
use crate::record::Outcome::Passed;
use crate::record::{Record, Suspect};
use crate::verdict::fixtures::{cluster, size};

/// The checks that keep a changed healthy run from passing.
fn against_run(change: impl FnOnce(&mut Record)) -> Vec<(String, Outcome)> {
    let mut record = cluster(2, 8, 400.0);
    change(&mut record);
    let checks = of_run(&record).into_iter();
    let deciding = checks.filter(|check| matches!(check.outcome, Failed | Inconclusive));
    deciding.map(|check| (check.name, check.outcome)).collect()
}

#[test]
fn every_error_doubt_and_suspect_ends_in_a_check() {
    assert_eq!(against_run(|_| {}), []);
    for is_suite in [false, true] {
        let stages = Vec::from_iter(is_suite.then(|| Passed.of("copies", "")));
        for &code in Code::ALL {
            let finding = Finding::new(code, "", "").with_severity(Severity::Error);
            let found = against_run(|record| {
                (record.stages, record.findings) = (stages.clone(), vec![finding; 2]);
            });
            assert!(matches!(found[..], [(_, Failed)]), "{code:?}: {found:?}");
        }
        let doubt = against_run(|record| {
            record.stages = stages.clone();
            record.findings.push(Finding::new(Code::Unjudged, "", ""));
        });
        assert_eq!(doubt, [("unjudged".into(), Inconclusive)]);
        let suspect = against_run(|record| {
            record.stages = stages.clone();
            record.suspects.push(Suspect::default());
        });
        assert_eq!(suspect, [("suspects".into(), Inconclusive)]);
    }
}

#[test]
fn a_benchmark_without_its_figures_is_not_judged() {
    let changes: [fn(&mut Record); 6] = [
        |record| record.benchmarks.clear(),
        |record| record.benchmarks[0].waived = Some("no GPU".into()),
        |record| record.benchmarks[0].summary = None,
        |record| record.benchmarks[0].rows.clear(),
        |record| record.benchmarks[0].rows = size(0, 1.0).into(),
        |record| record.benchmarks[0].rows[3].busbw_gb_s = Some(f64::INFINITY),
    ];
    for (at, change) in changes.into_iter().enumerate() {
        let expected = [("measurements".into(), Inconclusive)];
        assert_eq!(against_run(change), expected, "{at}");
    }
}
