#![no_main]

use std::collections::BTreeSet;

use busbw::internals::parsers::{Switches, hostlist, serve};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(switches) = Switches::parse(text) {
        text.split([' ', '=', '\n'])
            .for_each(|host| drop(switches.above(host)));
    }
    hostlist::expand(text);
    if let Ok(hosts) = serve::host_file(text) {
        assert!(!hosts.iter().any(|host| host.starts_with('-')));
        if let Some(again) = hostlist::expand(&hostlist::compress(hosts.iter().copied())) {
            assert_eq!(
                BTreeSet::from_iter(again.iter().map(String::as_str)),
                BTreeSet::from_iter(hosts)
            );
        }
    }
});
