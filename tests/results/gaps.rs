//! A figure that is missing, infinite or not a number never passes, and a collective that has no
//! ideal does not spoil the others.

use serde_json::{Value, json};

use crate::{TABLE, imported, with_log};

fn compared(old: &str, new: &str, code: i32) -> String {
    let run = with_log(new, "busbw compare old log").file("old", old);
    run.exits(code).stdout
}

/// The table as a Record that has passed and has no `checks`, with its rows changed.
fn saved(change: impl Fn(&mut Vec<Value>)) -> String {
    let mut record = imported(TABLE, 0);
    record.as_object_mut().unwrap().remove("checks");
    change(record["benchmarks"][0]["rows"].as_array_mut().unwrap());
    record.to_string()
}

#[test]
fn a_log_with_inf_or_nan_does_not_pass() {
    for word in ["inf", "nan", "-nan"] {
        for figures in ["66942.3  256.64  481.19", "105.29  159.34  298.76"] {
            let log = TABLE.replace(figures, &format!("0.00 {word} {word}"));
            assert_eq!(imported(&log, 3)["checks"][0]["outcome"], "inconclusive");
            assert!(compared(TABLE, &log, 3).contains("no finite figure"));
            compared(&log, TABLE, 3);
            with_log(&log, "busbw check log --min-busbw 400").exits(3);
        }
    }
}

#[test]
fn one_placement_does_not_speak_for_another_that_has_no_figure() {
    let no_rate = saved(|rows| rows[13]["busbw_gb_s"] = json!(null));
    for (flags, code) in [
        ("--min-busbw 400", 3),
        ("--platform p5", 3),
        ("--min-busbw 500", 1),
    ] {
        with_log(&no_rate, &format!("busbw check log {flags}")).exits(code);
    }
    assert!(compared(TABLE, &no_rate, 3).contains("the new run has no finite figure at 16 GiB"));
    for time in [json!(null), json!(0.0)] {
        let no_time = saved(|rows| rows[0]["time_us"] = time.clone());
        with_log(no_time, "busbw check log --max-latency-us 50").exits(3);
    }
}

#[test]
fn compare_does_not_pass_with_sizes_missing() {
    let (whole, smallest) = (saved(|_| {}), saved(|rows| rows.truncate(4)));
    compared(&whole, &whole, 0);
    assert!(compared(&whole, &smallest, 3).contains("old run's largest size, 16 GiB"));
    assert!(compared(&smallest, &whole, 3).contains("new run's largest size, 16 GiB"));
    let largest = saved(|rows| drop(rows.drain(..12)));
    assert!(compared(&whole, &largest, 3).contains("12 only in the old run"));
    compared(&largest, &whole, 0);
}

#[test]
fn a_collective_without_an_ideal_neither_spoils_nor_earns_a_pass() {
    let check = |log: String, code| with_log(log, "busbw check log --platform p5").exits(code);
    let sendrecv = TABLE.replace("all_reduce", "sendrecv");
    let both = check(format!("{TABLE}{sendrecv}"), 0);
    assert!(both.stdout.contains("not tested  sendrecv"), "{both}");
    check(TABLE.replace("480.71", "240.71") + &sendrecv, 1);
    check(sendrecv, 3);
}
