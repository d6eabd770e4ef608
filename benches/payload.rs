//! Host fill and verify, beside a plain copy of the same size.

use std::hint::black_box;

use busbw::internals::{Content, DataType, Op, Payload, simd};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

/// Well beyond the caches, as a sweep's costly sizes are.
const BYTES: usize = 128 << 20;

fn payload(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("payload");
    group
        .throughput(Throughput::BytesDecimal(BYTES as u64))
        .sample_size(10);
    let (source, mut target) = (vec![1u64; BYTES / 8], vec![2u64; BYTES / 8]);
    group.bench_function("copy", |timer| {
        timer.iter(|| black_box(&mut target).copy_from_slice(&source))
    });

    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut target);
    for datatype in [
        DataType::Float,
        DataType::Double,
        DataType::Bfloat16,
        DataType::Int8,
    ] {
        let payload = Payload {
            datatype,
            op: Op::Sum,
            ranks: 8,
            seed: 1,
        };
        let (input, result) = (
            payload.pattern(Content::Contribution(3)),
            payload.pattern(Content::Reduction),
        );
        group.bench_function(format!("fill/{datatype:?}"), |timer| {
            timer.iter(|| simd::fill(black_box(bytes), input, 0))
        });
        simd::fill(bytes, result, 0);
        group.bench_function(format!("verify/{datatype:?}"), |timer| {
            timer.iter(|| assert_eq!(simd::verify(black_box(bytes), result, 0).wrong, 0));
        });
    }
}

criterion_group!(benches, payload);
criterion_main!(benches);
