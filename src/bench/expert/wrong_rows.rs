//! A tally of wrong data.

/// How many rows are wrong, and a description of the first.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct WrongRows {
    pub count: u64,
    pub first: Option<String>,
}

impl WrongRows {
    pub fn add(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        self.first.get_or_insert_with(describe);
    }

    pub fn compare(&mut self, found: &[u8], expected: &[u8], what: impl FnOnce() -> String) {
        if found != expected {
            self.add(|| {
                let at = found
                    .iter()
                    .zip(expected)
                    .take_while(|(a, b)| a == b)
                    .count();
                format!(
                    "{}, byte {at}: expected {:#04x}, found {:#04x}",
                    what(),
                    expected[at],
                    found[at]
                )
            });
        }
    }
}
