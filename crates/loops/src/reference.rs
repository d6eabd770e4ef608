//! The reference implementation for checking a combine. It shares no arithmetic with `tokens`.

use half::bf16;

/// The rows, added in order as f32 and rounded once.
pub fn sum(rows: &[&[bf16]], length: usize) -> Vec<bf16> {
    let mut sums = vec![0f32; length];
    for row in rows {
        for (sum, value) in sums.iter_mut().zip(*row) {
            *sum += value.to_f32();
        }
    }
    sums.into_iter().map(bf16::from_f32).collect()
}
