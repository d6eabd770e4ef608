//! The cases that need no GPU. The threads of one NUMA node read or write the memory of a node.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use memmap2::MmapMut;

use super::catalogue::{Task, TestCase};
use super::figures::{self, CopyMismatch, Difference};
use super::{HostEvent, Plan, check_memory};
use crate::backend::{affinity, host};
use crate::bench::BenchContext;
use crate::error::Result;
use crate::machine::NumaNode;
use crate::measure::heartbeat;
use crate::measure::pattern::{Pattern, mix};
use crate::measure::simd;
use crate::measure::streaming::{self, STRIDE, Stores};
use crate::record::{Cell, Code, CopyRow, CopySettings, Details, End, Finding, Row};

/// The number of dependent loads in each latency sample.
const LOADS: usize = 1_000_000;
/// The distance between the links of the pointer chain. It is two cache lines, because processors
/// fetch lines in pairs.
const LINK_WORDS: usize = 16;
/// The byte that the write test stores. It is not zero, because some processors skip writes of
/// zeros.
const STORED: u8 = 0xa5;

pub struct HostCopier {
    nodes: Vec<NumaNode>,
    /// One buffer for each NUMA node.
    sources: Vec<MmapMut>,
    destinations: Vec<MmapMut>,
    settings: CopySettings,
    host: String,
    /// The number of threads that the cgroup's CPU quota allows.
    max_threads: usize,
}

/// The work for one cell of the matrix.
struct Work<'a> {
    task: Task,
    /// The CPUs that each thread may use.
    threads: Vec<Vec<usize>>,
    from: &'a mut [u8],
    to: &'a mut [u8],
}

impl HostCopier {
    pub fn new(plan: &Plan, ctx: BenchContext, emit: &mut dyn FnMut(HostEvent)) -> Result<Self> {
        let (settings, before) = (plan.settings, affinity::cpus());
        // Undo a launcher's binding to a core or a socket. Without a launcher, a binding such as
        // `taskset` is the user's choice, so it stays.
        if plan.is_launched && settings.affinity {
            affinity::run_anywhere();
        }
        let (allowed, max_threads) = (
            affinity::cpus(),
            thread::available_parallelism().map_or(1, usize::from),
        );
        let nodes = match settings.affinity {
            true => ctx.machine.numa_nodes(&allowed),
            false => vec![NumaNode {
                number: 0,
                cpus: allowed,
            }],
        };
        check_memory(2 * nodes.len() * settings.buffer_bytes, ctx.machine)?;
        let allocate = |node: &NumaNode| {
            let mut buffer = host::reserve(settings.buffer_bytes, "-b")?;
            affinity::run_on(node.cpus.clone());
            if nodes.len() > 1 {
                affinity::prefer_node(&mut buffer, node.number);
            }
            host::touch(&mut buffer);
            Ok(buffer)
        };
        let buffers = || nodes.iter().map(allocate).collect::<Result<Vec<_>>>();
        let (sources, destinations) = (buffers()?, buffers()?);
        affinity::run_on(before);

        let host = &ctx.job.host;
        for ((node, source), destination) in nodes.iter().zip(&sources).zip(&destinations) {
            let is_elsewhere =
                |byte| affinity::node_of(byte).is_some_and(|found| found != node.number);
            if nodes.len() > 1
                && [source, destination]
                    .iter()
                    .any(|buffer| buffer.iter().step_by(buffer.len() / 16).any(is_elsewhere))
            {
                let message = format!(
                    "host {host}: some of the memory asked of NUMA node {} came from another, so its figures mix the two",
                    node.number
                );
                emit(HostEvent::Finding(
                    Finding::new(
                        Code::NumaPlacement,
                        message,
                        "Free some of that node's memory, or lower -b.",
                    )
                    .at(host),
                ));
            }
        }
        let cache = nodes
            .iter()
            .map(|node| ctx.machine.cache_bytes(&node.cpus))
            .max()
            .unwrap_or(0);
        if settings.buffer_bytes < 2 * cache {
            let message = format!(
                "host {host} has {} MiB of cache, so its host figures are partly those of the cache",
                cache >> 20
            );
            emit(HostEvent::Finding(
                Finding::new(
                    Code::Cached,
                    message,
                    format!(
                        "To measure the memory itself, run memcpy_perf -b {}.",
                        cache >> 18
                    ),
                )
                .at(host),
            ));
        }
        Ok(Self {
            nodes,
            sources,
            destinations,
            settings,
            host: host.clone(),
            max_threads,
        })
    }

    pub fn numbers(&self) -> Vec<usize> {
        self.nodes.iter().map(|node| node.number).collect()
    }

    pub fn run(&mut self, case: &TestCase, task: Task, emit: &mut dyn FnMut(HostEvent)) {
        let count = self.nodes.len();
        for (row, column) in (0..count * count).map(|cell| (cell / count, cell % count)) {
            let is_read = matches!(task, Task::Load | Task::Latency);
            let (source, destination) = if is_read {
                (column, row)
            } else {
                (row, column)
            };
            let [src, dst] = [source, destination].map(|node| match self.settings.affinity {
                true => End::Part(format!("numa{}", self.nodes[node].number)),
                false => End::Part("host".into()),
            });
            let cpus = &self.nodes[row].cpus;
            let threads = match task {
                Task::CopyAlone | Task::Latency => 1,
                _ => cpus
                    .len()
                    .min(self.max_threads)
                    .min(self.settings.buffer_bytes / STRIDE),
            };
            let one_each = self.settings.affinity && threads == cpus.len();
            let mut work = Work {
                task,
                threads: (0..threads)
                    .map(|thread| {
                        if one_each {
                            vec![cpus[thread]]
                        } else {
                            cpus.clone()
                        }
                    })
                    .collect(),
                from: &mut self.sources[source],
                to: &mut self.destinations[destination],
            };
            let (method, samples, mismatches) = match task {
                Task::Latency => work.chase(&self.settings),
                _ => work.stream(&self.settings),
            };
            let wrong = mismatches.iter().map(|mismatch| mismatch.wrong).sum();
            if let Some(first) = mismatches.into_iter().next() {
                let device = if is_read { &src } else { &dst }.to_string();
                emit(HostEvent::Corruption(
                    CopyMismatch {
                        host: self.host.clone(),
                        device,
                        ..first
                    }
                    .finding(case, &src, &dst),
                ));
            }
            let figure = figures::median_or_mean(&samples, &self.settings);
            emit(HostEvent::Row(Box::new(Row {
                src: Some(src),
                dst: Some(dst),
                host: Some(self.host.clone()),
                details: Details::Copy(CopyRow {
                    cell: Cell {
                        matrix: 0,
                        row,
                        column,
                    },
                    method: Some(format!(
                        "{method}, {threads} thread{}",
                        if threads > 1 { "s" } else { "" }
                    )),
                }),
                ..figures::row(
                    case,
                    &self.settings,
                    self.settings.buffer_bytes,
                    figure,
                    samples,
                    wrong,
                )
            })));
        }
    }
}

type Measured = (&'static str, Vec<f64>, Vec<CopyMismatch>);

impl Work<'_> {
    fn stream(&mut self, settings: &CopySettings) -> Measured {
        let pattern = Pattern::noise(1);
        simd::fill(self.from, pattern, 0);
        // Try each kind of store to find the fastest. This is also the warm-up.
        let kinds = if self.task == Task::Load {
            &[Stores::Libc]
        } else {
            Stores::available()
        };
        let tries = Vec::from_iter(
            (0..3)
                .flat_map(|_| kinds)
                .map(|&stores| (self.passes(stores, 1), stores)),
        );
        let stores = tries
            .into_iter()
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(Stores::Libc, |best| best.1);

        let (mut samples, mut mismatches) = (Vec::new(), Vec::new());
        for _ in 0..settings.samples {
            if self.task != Task::Load {
                self.to.fill(!STORED);
            }
            samples.push(
                (self.from.len() * settings.loops) as f64
                    / self.passes(stores, settings.loops)
                    / 1e9,
            );
            mismatches.extend(settings.verify.then(|| self.check(pattern)).flatten());
        }
        (
            if self.task == Task::Load {
                "vector loads"
            } else {
                stores.name()
            },
            samples,
            mismatches,
        )
    }

    /// The time from the first thread's start to the last one's end.
    fn passes(&mut self, stores: Stores, passes: usize) -> f64 {
        let (task, count, strides) = (self.task, self.threads.len(), self.from.len() / STRIDE);
        let (start, mut from, mut to) = (&Barrier::new(count), &*self.from, &mut *self.to);
        let times = thread::scope(|scope| {
            let spawn = |(index, cpus): (usize, &Vec<usize>)| {
                let bytes = ((index + 1) * strides / count - index * strides / count) * STRIDE;
                let from = from.split_off(..bytes).unwrap_or_default();
                let (to, cpus) = (to.split_off_mut(..bytes).unwrap_or_default(), cpus.clone());
                scope.spawn(move || {
                    affinity::run_on(cpus);
                    start.wait();
                    let started = Instant::now();
                    for _ in 0..passes {
                        match task {
                            Task::Store => stores.set(to, STORED),
                            Task::Load => _ = black_box(streaming::sum(bytemuck::cast_slice(from))),
                            _ => stores.copy(from, to),
                        }
                        heartbeat::beat();
                    }
                    (started, Instant::now())
                })
            };
            let threads = Vec::from_iter(self.threads.iter().enumerate().map(spawn));
            threads
                .into_iter()
                .flat_map(|thread| thread.join())
                .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        });
        times.map_or(0.0, |(start, end)| (end - start).as_secs_f64())
    }

    fn check(&self, pattern: Pattern) -> Option<CopyMismatch> {
        let bytes = if self.task == Task::Load {
            &*self.from
        } else {
            &*self.to
        };
        let words: &[u64] = bytemuck::cast_slice(bytes);
        let (wrong, first, expected) = if self.task == Task::Store {
            let expected = u64::from_ne_bytes([STORED; 8]);
            let first = words.iter().position(|&word| word != expected)?;
            (
                words.iter().filter(|&&word| word != expected).count() as u64,
                first,
                expected,
            )
        } else {
            let tally = simd::verify(bytes, pattern, 0);
            (tally.wrong, tally.first?, pattern.element(tally.first?))
        };
        Some(mismatch(wrong, 8 * first, expected, words[first]))
    }

    /// The chain is one random cycle through the whole buffer, which no prefetcher can follow.
    fn chase(&mut self, settings: &CopySettings) -> Measured {
        let words: &mut [u64] = bytemuck::cast_slice_mut(self.from);
        let mut order = Vec::from_iter((0..words.len()).step_by(LINK_WORDS));
        for last in (1..order.len()).rev() {
            order.swap(last, mix(last as u32) as usize % (last + 1));
        }
        for (index, &link) in order.iter().enumerate() {
            words[link] = order[(index + 1) % order.len()] as u64;
        }
        let before = affinity::cpus();
        affinity::run_on(self.threads.concat());
        let (mut samples, mut mismatches) = (Vec::new(), Vec::new());
        // The first walk is the warm-up.
        for walk in 0..=settings.samples {
            heartbeat::beat();
            let [start, end] = [walk, walk + 1].map(|walk| order[walk * LOADS % order.len()]);
            let started = Instant::now();
            let found = black_box((0..LOADS).fold(black_box(start), |at, _| {
                words.get(at).map_or(at, |&next| next as usize)
            }));
            samples
                .extend((walk > 0).then(|| started.elapsed().as_secs_f64() * 1e6 / LOADS as f64));
            mismatches.extend(
                (settings.verify && found != end)
                    .then(|| mismatch(1, 8 * end, end as u64, found as u64)),
            );
        }
        affinity::run_on(before);
        ("dependent loads", samples, mismatches)
    }
}

/// The caller fills in the host and the device.
fn mismatch(wrong: u64, offset: usize, expected: u64, found: u64) -> CopyMismatch {
    CopyMismatch {
        host: String::new(),
        device: String::new(),
        wrong,
        difference: Difference::Word { offset },
        expected,
        found,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_cover_the_whole_buffer_and_a_flipped_bit_is_found() {
        for task in [Task::Copy, Task::Load, Task::Store] {
            let [mut from, mut to] = [(); 2].map(|()| host::reserve(7 * STRIDE, "-b").unwrap());
            let mut work = Work {
                task,
                threads: vec![affinity::cpus(); 3],
                from: &mut from,
                to: &mut to,
            };
            let settings = CopySettings {
                buffer_bytes: 7 * STRIDE,
                samples: 2,
                loops: 1,
                verify: true,
                ..CopySettings::default()
            };
            let (_, samples, mismatches) = work.stream(&settings);
            assert_eq!((samples.len(), mismatches.len()), (2, 0));

            work.from[4096] ^= 1;
            work.to[4096] ^= 1;
            let found = work.check(Pattern::noise(1)).unwrap();
            assert_eq!(
                (found.wrong, found.difference, found.found ^ found.expected),
                (1, Difference::Word { offset: 4096 }, 1)
            );
        }
    }
}
