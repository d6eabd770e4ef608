//! Input and flags that cannot be used: exit 2, with the cause.

use crate::{TABLE, fixture, with_log};

#[test]
fn input_past_a_limit_is_refused_before_its_end() {
    for (line, said) in [
        ("busbw import /dev/zero", "line 1 is longer than 1 MiB"),
        (
            "(echo '{\"a\":'; yes '[') | busbw check -",
            "nested more than 32 deep",
        ),
        (
            "(printf '{\"a\":'; yes '[' | tr -d '\\n') | busbw check -",
            "nested more than 32 deep",
        ),
        (
            "truncate -s 17G big && busbw report big -o r.md",
            "longer than 16 GiB",
        ),
        ("busbw check log --rules /dev/zero", "longer than 1 MiB"),
        (
            "printf 'a = %09999d' 0 | tr 0 '[' >r && busbw check log --rules r",
            "max recursion depth",
        ),
    ] {
        with_log(TABLE, line).exits(2).says_once(said);
    }
}

#[test]
fn what_is_no_result_is_named() {
    let record = fixture("all_reduce").to_string();
    let newer = r#"{"schema": 2, "benchmarks": {"of": "another shape"}}"#;
    for (text, said) in [
        ("", "log: it is empty"),
        ("hello\n", "no result was found"),
        ("[1, 2]", "no result was found"),
        (
            " * EP: 0/2 | dispatch: fast",
            "line 1 has figures that cannot be read",
        ),
        (newer, "a Record of schema 2, and this busbw reads 1"),
        (
            &record[..record.find("\"findings\"").unwrap()],
            "is cut short",
        ),
        (
            &record.replace("\"passed\"", "\"fine\""),
            "unknown variant `fine`",
        ),
        (&record.repeat(2), "a Record and other results"),
    ] {
        with_log(text, "busbw check log --min-busbw 0")
            .exits(2)
            .says_once(said);
    }
}

#[test]
fn bad_flags_and_paths_are_named() {
    for (arguments, said) in [
        ("import missing", "missing: No such file"),
        ("import .", "Is a directory"),
        ("check log --min-busbw 400GB", "with no unit"),
        ("check log --min-busbw nan", "with no unit"),
        ("check log --tolerance 0.1", "write 10% or 0.1%"),
        ("check log --oversubscription 0.5", "a ratio from 1 up"),
        ("compare - -", "standard input is named twice"),
        ("report log -o r.pdf", "cannot tell the format"),
        ("report log -o none/r.md", "cannot write none/r.md"),
        ("report log.md -o ./log.md", "both read and replaced"),
    ] {
        let run = with_log(TABLE, &format!("busbw {arguments}")).file("log.md", TABLE);
        run.exits(2).says_once(said);
    }
}
