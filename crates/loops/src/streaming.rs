//! Loops that move host memory as fast as one core can. Which is best depends on the processor and
//! the size, so callers try each.

use std::hint::black_box;

/// Buffers must be page-aligned, and their length must be a multiple of this.
pub const STRIDE: usize = 4 * RUN;
/// The distance between interleaved streams. Streams that are only a page apart are no faster than
/// one.
const RUN: usize = 64 << 10;
const LINE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// `memcpy` and `memset`.
    Libc,
    /// Non-temporal stores do not read the cache line that they overwrite.
    NonTemporal,
    /// Non-temporal stores in four streams at once. Each stream gets its own hardware prefetcher.
    Interleaved,
}

impl Stores {
    /// The kinds of store that this processor supports.
    pub fn available() -> &'static [Self] {
        if line::is_available() {
            &[Self::Libc, Self::NonTemporal, Self::Interleaved]
        } else {
            &[Self::Libc]
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Libc => "libc",
            Self::NonTemporal => "non-temporal stores",
            Self::Interleaved => "interleaved non-temporal stores",
        }
    }

    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        match self {
            Self::Libc => to.copy_from_slice(black_box(from)),
            // SAFETY: `from` has a line at every offset at which `to` has one.
            _ => unsafe { self.stream(to, |offset| from.as_ptr().add(offset)) },
        }
        black_box(to);
    }

    pub fn set(self, to: &mut [u8], byte: u8) {
        let line = [byte; LINE];
        match self {
            Self::Libc => to.fill(black_box(byte)),
            // SAFETY: the source is always that line.
            _ => unsafe { self.stream(to, |_| line.as_ptr()) },
        }
        black_box(to);
    }

    /// # Safety
    /// For each line of `to`, `source` gives a line that can be read.
    unsafe fn stream(self, to: &mut [u8], source: impl Fn(usize) -> *const u8) {
        assert!(
            line::is_available()
                && to.len().is_multiple_of(STRIDE)
                && to.as_ptr().addr().is_multiple_of(LINE)
        );
        // SAFETY: the assertion and the caller's guarantee are all that `each_line` requires.
        unsafe {
            match self {
                Self::Interleaved => each_line::<4>(to, source),
                _ => each_line::<1>(to, source),
            }
        }
    }
}

/// # Safety
/// As for `Stores::stream`, whose assertion holds.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
unsafe fn each_line<const RUNS: usize>(to: &mut [u8], source: impl Fn(usize) -> *const u8) {
    for start in (0..to.len()).step_by(RUNS * RUN) {
        for within in (0..RUN).step_by(2 * LINE) {
            let offset = |run: usize, half: usize| start + run * RUN + within + half * LINE;
            // All loads come first, because a load would wait for an earlier store to the same
            // offset in another page.
            // SAFETY: each offset is that of a whole, aligned line of `to`.
            unsafe {
                let mut held = [[std::mem::zeroed(); 2]; RUNS];
                for (run, lines) in held.iter_mut().enumerate() {
                    *lines = [0, 1].map(|half| {
                        source(offset(run, half))
                            .cast::<line::Line>()
                            .read_unaligned()
                    });
                }
                for (run, [first, second]) in held.into_iter().enumerate() {
                    line::store(to.as_mut_ptr().add(offset(run, 0)), first);
                    line::store(to.as_mut_ptr().add(offset(run, 1)), second);
                }
            }
        }
    }
    line::fence();
}

/// The wrapping sum of the words. It reads memory without writing any.
pub fn sum(words: &[u64]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if line::is_available() {
        #[target_feature(enable = "avx2")]
        fn avx2(words: &[u64]) -> u64 {
            sum_portably(words)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { avx2(words) };
    }
    sum_portably(words)
}

#[inline(always)]
fn sum_portably(words: &[u64]) -> u64 {
    black_box(words)
        .iter()
        .fold(0, |sum, &word| sum.wrapping_add(word))
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod line {
    use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_stream_si256};

    pub type Line = [__m256i; 2];

    pub fn is_available() -> bool {
        is_x86_feature_detected!("avx2")
    }

    /// # Safety
    /// `to` points to an aligned line, and `fence` comes before any other use of it.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub unsafe fn store(to: *mut u8, [low, high]: Line) {
        // SAFETY: a line is two vectors.
        unsafe {
            _mm256_stream_si256(to.cast(), low);
            _mm256_stream_si256(to.cast::<__m256i>().add(1), high);
        }
    }

    /// The address does not have to be valid.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[target_feature(enable = "avx2")]
    pub fn fence() {
        _mm_sfence();
    }
}

#[cfg(target_arch = "aarch64")]
pub(crate) mod line {
    pub type Line = [std::arch::aarch64::uint8x16_t; 4];

    pub fn is_available() -> bool {
        true
    }

    /// # Safety
    /// `to` points to a line.
    #[inline(always)]
    pub unsafe fn store(to: *mut u8, [a, b, c, d]: Line) {
        // SAFETY: it writes those bytes and no others.
        unsafe {
            std::arch::asm!(
                "stnp {a:q}, {b:q}, [{to}]",
                "stnp {c:q}, {d:q}, [{to}, #32]",
                to = in(reg) to, a = in(vreg) a, b = in(vreg) b, c = in(vreg) c, d = in(vreg) d,
                options(nostack, preserves_flags),
            );
        }
    }

    /// The address does not have to be valid.
    #[inline(always)]
    pub fn prefetch(address: *const u8) {
        // SAFETY: it is a hint, which never faults.
        unsafe {
            std::arch::asm!(
                "prfm pldl1keep, [{address}]",
                address = in(reg) address,
                options(nostack, preserves_flags, readonly),
            );
        }
    }

    /// No fence is needed, because these stores are ordered like any others.
    pub fn fence() {}
}

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;

    use super::*;

    #[test]
    fn every_kind_of_store_writes_its_range_and_no_more() {
        let from = Vec::from_iter((0..3 * STRIDE).map(|index| (index % 251) as u8));
        for stores in Stores::available() {
            let mut to = MmapMut::map_anon(5 * STRIDE).unwrap();
            stores.copy(&from, &mut to[STRIDE..4 * STRIDE]);
            assert!(to[STRIDE..4 * STRIDE] == from, "{stores:?}");
            stores.set(&mut to[STRIDE..4 * STRIDE], 1);
            assert_eq!(
                sum(bytemuck::cast_slice(&to)),
                0x0101_0101_0101_0101u64.wrapping_mul(3 * STRIDE as u64 / 8)
            );
        }
    }
}
