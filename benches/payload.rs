//! Host fill and verify against a plain copy of the same size, as a table of docs/performance.md.
//! Each figure is a median over interleaved rounds, in the thread's processor time.

use std::hint::black_box;

use busbw::internals::{Content, DataType, Op, Payload, simd};

/// Well beyond the caches, as a sweep's costly sizes are.
const BYTES: usize = 128 << 20;
const ROUNDS: usize = 9;
const TARGET: f64 = 0.5;

fn thread_seconds() -> f64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a timespec.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    assert_eq!(status, 0);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn gb_s(work: impl FnOnce()) -> f64 {
    let started = thread_seconds();
    work();
    BYTES as f64 / (thread_seconds() - started) / 1e9
}

fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn main() {
    let (source, mut target) = (vec![1u64; BYTES / 8], vec![2u64; BYTES / 8]);
    println!("| Type | Copy, GB/s | Fill, GB/s | Ratio | Verify, GB/s | Ratio | Target |");
    println!("|---|---|---|---|---|---|---|");
    for datatype in DataType::ALL {
        let payload = Payload {
            datatype,
            op: Op::Sum,
            ranks: 8,
            seed: 1,
        };
        let [input, result] =
            [Content::Contribution(3), Content::Reduction].map(|content| payload.pattern(content));
        let rounds = [(); ROUNDS].map(|()| {
            let copy = gb_s(|| black_box(&mut target).copy_from_slice(&source));
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut target);
            let fill = gb_s(|| simd::fill(black_box(bytes), input, 0));
            simd::fill(bytes, result, 0);
            let verify = gb_s(|| assert_eq!(simd::verify(black_box(bytes), result, 0).wrong, 0));
            [copy, fill, verify]
        });
        let [copy, fill, verify] =
            [0, 1, 2].map(|which| median(rounds.iter().map(|round| round[which])));
        println!(
            "| `{}` | {copy:.1} | {fill:.1} | {:.2} | {verify:.1} | {:.2} | at least {TARGET} |",
            format!("{datatype:?}").to_lowercase(),
            fill / copy,
            verify / copy
        );
    }
}
