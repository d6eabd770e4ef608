//! The fill and verify kernels, on whichever CUDA driver is loaded: real or simulated.
//!
//! `check` holds them against the Rust reference, bit for bit. `rates SIZE` times them against the
//! device's own copy.

use busbw::internals::*;

struct Gpu {
    context: Context,
    stream: Stream,
    kernels: PayloadKernels,
}

fn main() -> Result<()> {
    let device = Driver::load()?.device(0)?;
    println!("{}", device.name()?);
    let context = device.open()?;
    let gpu = Gpu {
        context,
        stream: Stream::new(context)?,
        kernels: PayloadKernels::load(context)?,
    };
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["check"] => check(&gpu),
        ["rates", size] => rates(&gpu, parse_size(size).expect("a size, like 1G")),
        _ => panic!("usage: gpu_kernels check | rates SIZE"),
    }
}

fn check(gpu: &Gpu) -> Result<()> {
    const LONG: usize = 300_001;
    let buffer = DeviceBuffer::new(gpu.context, 8 * (LONG + 32))?;
    let mut cases = 0;
    for datatype in DataType::ALL {
        for op in Op::ALL {
            for content in [
                Content::Contribution(1),
                Content::Reduction,
                Content::Block(9),
            ] {
                // Shorter than a vector, ragged at both ends, and over the end of a 32-bit piece.
                let long = if op == Op::Sum { LONG } else { 500 };
                for (ranks, offset, count, first) in
                    [(2, 1, 1, 0), (7, 3, 77, 5), (300, 0, long, (1 << 32) - 99)]
                {
                    let pattern = Payload {
                        datatype,
                        op,
                        ranks,
                        seed: cases,
                    }
                    .pattern(content);
                    check_case(
                        gpu,
                        buffer.span(),
                        pattern,
                        (16 / datatype.width() + offset, count, first),
                    )?;
                    cases += 1;
                }
            }
        }
    }
    println!("{cases} cases match the reference");
    buffer.close()
}

fn check_case(
    gpu: &Gpu,
    buffer: Span,
    pattern: Pattern,
    (offset, count, first): (usize, usize, usize),
) -> Result<()> {
    const UNTOUCHED: u8 = 0xa5;
    let Gpu {
        stream, kernels, ..
    } = gpu;
    let width = pattern.width as usize;
    let range = offset * width..(offset + count) * width;
    let (around, span) = (buffer.slice(0..range.end + 32), buffer.slice(range.clone()));
    let verify = || {
        let found = kernels.verify(stream, [(span, pattern, first)])?;
        Ok(found.map(|found| {
            (
                found.wrong,
                (found.lowest_address - span.address()) as usize / width,
            )
        }))
    };

    stream.set(around, UNTOUCHED)?;
    kernels.fill(stream, span, pattern.inverted(), first)?;
    assert_eq!(verify()?, Some((count as u64, 0)), "{pattern:?}");

    kernels.fill(stream, span, pattern, first)?;
    let mut expected = vec![UNTOUCHED; around.bytes()];
    for (index, element) in expected[range.clone()].chunks_mut(width).enumerate() {
        element.copy_from_slice(&pattern.element(first + index).to_le_bytes()[..width]);
    }
    assert!(stream.read(around)? == expected, "{pattern:?}");
    assert_eq!(verify()?, None, "{pattern:?}");

    // The lowest bit is within the tolerance of a floating average; the third is not.
    let victim = count * 2 / 3;
    for (bit, is_wrong) in [(1, pattern.tolerance == 0), (4, true)] {
        let byte = range.start + victim * width;
        stream.set(buffer.slice(byte..byte + 1), expected[byte] ^ bit)?;
        assert_eq!(verify()?, is_wrong.then_some((1, victim)), "{pattern:?}");
    }
    Ok(())
}

fn rates(gpu: &Gpu, bytes: usize) -> Result<()> {
    const REPEATS: usize = 10;
    let Gpu {
        context,
        stream,
        kernels,
    } = gpu;
    let (source, target) = (
        DeviceBuffer::new(*context, bytes)?,
        DeviceBuffer::new(*context, bytes)?,
    );
    let (start, end) = (Event::new(*context)?, Event::new(*context)?);
    let gb_s = |moved: usize, work: &dyn Fn() -> Result<()>| -> Result<f64> {
        work()?;
        stream.record(&start)?;
        (0..REPEATS).try_for_each(|_| work())?;
        stream.record(&end)?;
        stream.synchronize()?;
        Ok((moved * REPEATS) as f64 / end.seconds_since(&start)? / 1e9)
    };
    let copy = gb_s(2 * bytes, &|| stream.copy(source.span(), target.span()))?;
    println!("copy: {copy:.0} GB/s, read plus written; the target is 70% of it");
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
        let fill = gb_s(bytes, &|| kernels.fill(stream, target.span(), input, 0))?;
        kernels.fill(stream, target.span(), result, 0)?;
        let verify = gb_s(bytes, &|| {
            assert_eq!(kernels.verify(stream, [(target.span(), result, 0)])?, None);
            Ok(())
        })?;
        let [fill_share, verify_share] = [fill, verify].map(|rate| 100.0 * rate / copy);
        println!(
            "{datatype:?}: fill {fill:.0} GB/s ({fill_share:.0}%), verify {verify:.0} GB/s ({verify_share:.0}%)"
        );
    }
    Ok(())
}
