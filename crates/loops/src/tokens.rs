//! The four steps of dispatch and combine, in host memory. `kernels/expert.cu` has the same steps
//! and structs for a GPU, which is why addresses are plain numbers.
//!
//! Each hop moves rows into buckets. `route` assigns each row its places in the buckets, and
//! `fan_out` copies it there. Later, `fold` sums the rows that have come back to those places.

use crate::streaming::line;

/// The size of a cache line. Rows are aligned to it, and their size is a multiple of it.
pub const LINE: usize = 64;
/// The distance between two counts. A GPU serialises additions to counts that share a cache line.
pub const COUNT_BYTES: usize = 128;
/// Marks the expert of an unused top-k choice, and the bucket of a choice that has no place.
pub const NOWHERE: u32 = !0;
pub const MAX_TOPK: usize = 32;
pub const MAX_BIASES: usize = 2;

/// Where a row goes for one of its top-k choices. If several choices share a bucket, only the last
/// gets a place.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Place {
    bucket: u32,
    slot: u32,
}

/// The address of a region's rows, and the address to write their count to. The second may be 0.
pub type Target = [u64; 2];

/// Regions of rows, each with a count.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub start: u64,
    pub counts: u64,
    pub places: u64,
    pub region_bytes: u64,
    pub regions: u32,
    pub capacity: u32,
    pub row_bytes: u32,
    pub topk: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Buckets {
    /// The address of an array with a `Target` for each bucket.
    pub table: u64,
    pub counts: u64,
    /// If the buckets share a region, this is the address of an array with each bucket's first
    /// slot. Otherwise it is 0.
    pub starts: u64,
    pub number: u32,
    /// The number of slots in a region.
    pub room: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub rows: Rows,
    pub buckets: Buckets,
    /// The offset of the expert ids within a row.
    pub ids_at: u32,
    pub first_expert: u32,
    pub experts_each: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Arrange {
    pub buckets: Buckets,
    pub alignment: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FanOut {
    pub rows: Rows,
    pub buckets: Buckets,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    /// Only their counts and places are read.
    pub rows: Rows,
    pub buckets: Buckets,
    /// A `Target` for each region's sums.
    pub targets: u64,
    pub bias: u64,
    pub bias_stride: u64,
    pub biases: u32,
    /// The first this many bytes of a row are BF16, and the rest is f32.
    pub value_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Route(Route),
    Arrange(Arrange),
    FanOut(FanOut),
    Fold(Fold),
}

/// Rows are prefetched this many bytes ahead. The hardware prefetcher falls behind when there are
/// more stores than loads.
const AHEAD: u64 = 2048;
const ROWS_AHEAD: u32 = 8;
/// Rows are summed this many bytes at a time.
const BLOCK: usize = 16 * LINE;

type Words = [u32; LINE / 4];

impl Kernel {
    /// With `streams`, rows are written with non-temporal stores.
    ///
    /// # Safety
    /// Every address, those in the tables too, is of aligned memory that is as large as the structs
    /// say, and that nothing else writes meanwhile. Counts and ids may be anything.
    pub unsafe fn run(&self, streams: bool) {
        // SAFETY: the caller guarantees that the memory is valid, and the processor has the
        // instructions.
        unsafe {
            match self {
                Self::Route(job) => route(job),
                Self::Arrange(job) => arrange(job),
                Self::FanOut(job) if streams && line::is_available() => fan_out_streaming(job),
                Self::FanOut(job) => fan_out(job),
                Self::Fold(job) if line::is_available() => fold_wide(job, streams),
                Self::Fold(job) => fold(job, |to, words| to.write(words)),
            }
        }
    }
}

// The unsafe functions below have the same safety requirements as `Kernel::run`.

fn count(counts: u64, index: u32) -> *mut u32 {
    (counts as usize + index as usize * COUNT_BYTES) as *mut u32
}

impl Rows {
    /// Each row's region, slot and places.
    unsafe fn each(&self) -> impl Iterator<Item = (u32, u32, &mut [Place])> {
        (0..self.regions).flat_map(move |region| {
            // SAFETY: each region has a count.
            let rows = unsafe { *count(self.counts, region) }.min(self.capacity);
            (0..rows).map(move |slot| {
                let row = region as usize * self.capacity as usize + slot as usize;
                let (places, topk) = (self.places as *mut Place, self.topk as usize);
                // SAFETY: each slot has places of its own, and is visited once.
                let places =
                    unsafe { std::slice::from_raw_parts_mut(places.add(row * topk), topk) };
                (region, slot, places)
            })
        })
    }

    fn offset(&self, slot: u32) -> u64 {
        u64::from(slot) * u64::from(self.row_bytes)
    }

    fn row(&self, region: u32, slot: u32) -> u64 {
        self.start + u64::from(region) * self.region_bytes + self.offset(slot)
    }
}

unsafe fn target(table: u64, index: u32) -> Target {
    // SAFETY: the table has that entry.
    unsafe { *(table as *const Target).add(index as usize) }
}

impl Buckets {
    /// Add the addresses of a row's places to `found`. Places that are out of range, because of
    /// corrupt ids, are skipped.
    unsafe fn find(&self, rows: &Rows, places: &[Place], found: &mut Vec<u64>) {
        for place in places.iter().filter(|place| place.bucket != NOWHERE) {
            // SAFETY: `route` gives only buckets that exist.
            unsafe {
                let starts = (self.starts as *const u32).wrapping_add(place.bucket as usize);
                let slot = place.slot + if self.starts == 0 { 0 } else { *starts };
                if slot < self.room {
                    found.push(target(self.table, place.bucket)[0] + rows.offset(slot));
                }
            }
        }
    }
}

unsafe fn route(job: &Route) {
    let mut buckets = [0; MAX_TOPK];
    // SAFETY: a row has an id for each place, and each bucket has a count.
    unsafe {
        for (region, slot, places) in job.rows.each() {
            let ids = (job.rows.row(region, slot) + u64::from(job.ids_at)) as *const u32;
            // Rows are too far apart for the hardware prefetcher.
            if line::is_available() {
                line::prefetch(
                    ids.wrapping_byte_add(job.rows.offset(ROWS_AHEAD) as usize)
                        .cast(),
                );
            }
            let buckets = &mut buckets[..places.len()];
            for (choice, bucket) in buckets.iter_mut().enumerate() {
                // An unused choice, or an expert below the first, gives a bucket far beyond the
                // last.
                *bucket = (*ids.add(choice)).wrapping_sub(job.first_expert) / job.experts_each;
            }
            for (choice, &bucket) in buckets.iter().enumerate() {
                let is_last = !buckets[choice + 1..].contains(&bucket);
                places[choice] = if bucket < job.buckets.number && is_last {
                    let count = count(job.buckets.counts, bucket);
                    Place {
                        bucket,
                        slot: count.replace(*count + 1),
                    }
                } else {
                    Place {
                        bucket: NOWHERE,
                        slot: 0,
                    }
                };
            }
        }
    }
}

unsafe fn arrange(&Arrange { buckets, alignment }: &Arrange) {
    let mut start = 0;
    for bucket in 0..buckets.number {
        // SAFETY: each bucket has a start and a count.
        unsafe {
            *(buckets.starts as *mut u32).add(bucket as usize) = start;
            start += (*count(buckets.counts, bucket)).next_multiple_of(alignment);
        }
    }
}

#[inline(always)]
unsafe fn each_copy(FanOut { rows, buckets }: &FanOut, copy: impl Fn(u64, &[u64])) {
    let mut to = Vec::with_capacity(MAX_TOPK);
    // SAFETY: each bucket has a target and a count.
    unsafe {
        for bucket in 0..buckets.number {
            if let Some(theirs) = (target(buckets.table, bucket)[1] as *mut u32).as_mut() {
                *theirs = *count(buckets.counts, bucket);
            }
        }
        for (region, slot, places) in rows.each() {
            to.clear();
            buckets.find(rows, places, &mut to);
            copy(rows.row(region, slot), &to);
        }
    }
}

unsafe fn fan_out(job: &FanOut) {
    let bytes = job.rows.row_bytes as usize;
    // SAFETY: these are different rows.
    unsafe {
        each_copy(job, |from, places| {
            for &to in places {
                std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes);
            }
        });
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
unsafe fn fan_out_streaming(job: &FanOut) {
    // SAFETY: these are lines of different rows, and the fence follows.
    unsafe {
        each_copy(job, |from, places| {
            for offset in (0..u64::from(job.rows.row_bytes)).step_by(LINE) {
                line::prefetch((from + offset + AHEAD) as *const u8);
                let held = *((from + offset) as *const line::Line);
                for &to in places {
                    line::store((to + offset) as *mut u8, held);
                }
            }
        });
        line::fence();
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
unsafe fn fold_wide(job: &Fold, streams: bool) {
    // SAFETY: each address is of an aligned line, and the fence follows.
    unsafe {
        match streams {
            true => fold(job, |to, words| {
                line::store(to.cast(), std::mem::transmute::<Words, line::Line>(words))
            }),
            false => fold(job, |to, words| to.write(words)),
        }
        line::fence();
    }
}

#[inline(always)]
unsafe fn fold(job: &Fold, store: impl Fn(*mut Words, Words)) {
    let (rows, mut terms) = (&job.rows, Vec::with_capacity(MAX_BIASES + MAX_TOPK));
    let mut sums = [0; BLOCK / 4];
    // SAFETY: each region has a target, and these are lines of whole rows.
    unsafe {
        for (region, slot, places) in rows.each() {
            let bias = |index| job.bias + index * job.bias_stride + rows.offset(slot);
            terms.clear();
            terms.extend((0..job.biases.into()).map(bias));
            job.buckets.find(rows, places, &mut terms);
            let to = target(job.targets, region)[0] + rows.offset(slot);
            let summed = match terms.len() {
                1 => 0,
                _ => u64::from(job.value_bytes).next_multiple_of(LINE as u64),
            };
            for start in (0..summed).step_by(BLOCK) {
                let words = BLOCK.min((summed - start) as usize) / 4;
                let block =
                    |term: &u64| std::slice::from_raw_parts((term + start) as *const u32, words);
                let sums = &mut sums[..words];
                sum_values(terms.iter().map(block), sums);
                for (index, &line) in sums.as_chunks().0.iter().enumerate() {
                    store(((to + start) as *mut Words).add(index), line);
                }
            }
            for offset in (summed..u64::from(rows.row_bytes)).step_by(LINE) {
                let line = |term: &u64| *((term + offset) as *const Words);
                let sum = match &terms[..] {
                    [only] => line(only),
                    _ => sum_weights(terms.iter().map(line)),
                };
                store((to + offset) as *mut Words, sum);
            }
        }
    }
}

/// A word holds two BF16 values. They are added as f32, and rounded once, to nearest with ties to
/// even. This works on blocks because the compiler vectorises loops over a block, but not those
/// over a single line.
#[inline(always)]
fn sum_values<'a>(blocks: impl Iterator<Item = &'a [u32]>, sums: &mut [u32]) {
    const HIGH: u32 = 0xffff_0000;
    let (mut low, mut high) = ([0f32; BLOCK / 4], [0f32; BLOCK / 4]);
    for block in blocks {
        for ((low, high), word) in low.iter_mut().zip(&mut high).zip(block) {
            *low += f32::from_bits(word << 16);
            *high += f32::from_bits(word & HIGH);
        }
    }
    let rounded = |sum: &f32| {
        sum.to_bits()
            .wrapping_add(0x7fff + (sum.to_bits() >> 16 & 1))
    };
    for ((sum, low), high) in sums.iter_mut().zip(&low).zip(&high) {
        *sum = rounded(high) & HIGH | rounded(low) >> 16;
    }
}

#[inline(always)]
fn sum_weights(lines: impl Iterator<Item = Words>) -> Words {
    let add = |sums: [f32; LINE / 4], words: Words| {
        std::array::from_fn(|lane| sums[lane] + f32::from_bits(words[lane]))
    };
    lines.fold([0.0; LINE / 4], add).map(f32::to_bits)
}
