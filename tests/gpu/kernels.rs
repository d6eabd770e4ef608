//! The kernels, on whichever CUDA driver is loaded: real or simulated.
//!
//! `check` holds fill and verify against the Rust reference, bit for bit. `rates SIZE` times them against the
//! device's own copy. `experts TOKENS HIDDEN` does both for dispatch and combine, with eight ranks
//! on the one GPU.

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
        ["experts", tokens, hidden] => experts(
            &gpu,
            device,
            [tokens, hidden].map(|number| number.parse().expect("a number")),
        ),
        _ => panic!("usage: gpu_kernels check | rates SIZE | experts TOKENS HIDDEN"),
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
                // Shorter than a vector, ragged at both ends, over the end of a 32-bit piece, and
                // over the ends of the first rows, in rows of the usual length and in longer ones.
                let long = if op == Op::Sum { LONG } else { 500 };
                let row = Pattern::default().columns() as usize;
                for (ranks, offset, count, first) in [
                    (2, 1, 1, 0),
                    (7, 3, 77, 5),
                    (300, 0, long, (1 << 32) - 99),
                    (5, 1, 300, 2 * row - 101),
                    (10_000, 2, long / 3, 9 * row + 7),
                ] {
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

impl Gpu {
    fn gb_s(&self, moved: usize, work: &dyn Fn() -> Result<()>) -> Result<f64> {
        const REPEATS: usize = 10;
        let (start, end) = (Event::new(self.context)?, Event::new(self.context)?);
        work()?;
        self.stream.record(&start)?;
        (0..REPEATS).try_for_each(|_| work())?;
        self.stream.record(&end)?;
        self.stream.synchronize()?;
        Ok((moved * REPEATS) as f64 / end.seconds_since(&start)? / 1e9)
    }

    /// Bytes read plus bytes written.
    fn copy_gb_s(&self, bytes: usize) -> Result<f64> {
        let both = DeviceBuffer::new(self.context, 2 * bytes)?;
        let (source, target) = (
            both.span().slice(0..bytes),
            both.span().slice(bytes..2 * bytes),
        );
        let rate = self.gb_s(2 * bytes, &|| self.stream.copy(source, target))?;
        both.close().map(|()| rate)
    }
}

fn experts(gpu: &Gpu, device: Device, [tokens, hidden]: [usize; 2]) -> Result<()> {
    let copy = gpu.copy_gb_s(16 * tokens * hidden)?;
    println!("copy: {copy:.0} GB/s, read plus written; the target is 80% of it");
    for virtual_ranks::OperationResult { name, wrong, gb_s } in
        virtual_ranks::run(device, tokens, hidden)?
    {
        println!(
            "{name}: {gb_s:.0} GB/s ({:.0}%), {wrong} wrong",
            100.0 * gb_s / copy
        );
        assert_eq!(wrong, 0);
    }
    Ok(())
}

fn rates(gpu: &Gpu, bytes: usize) -> Result<()> {
    let Gpu {
        context,
        stream,
        kernels,
    } = gpu;
    let (target, copy) = (DeviceBuffer::new(*context, bytes)?, gpu.copy_gb_s(bytes)?);
    println!("copy: {copy:.0} GB/s, read plus written; the target is 70% of it");
    for datatype in DataType::ALL {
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
        let fill = gpu.gb_s(bytes, &|| kernels.fill(stream, target.span(), input, 0))?;
        kernels.fill(stream, target.span(), result, 0)?;
        let verify = gpu.gb_s(bytes, &|| {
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
