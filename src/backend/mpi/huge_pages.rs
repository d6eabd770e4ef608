//! Huge pages for memory that MPI shares between processes.
//!
//! That memory is a file in /dev/shm, which has small pages unless it was mounted otherwise. From
//! Linux 6.1, a process can still ask for huge pages, but only if the mapping's addresses and the
//! file's offsets have the same alignment. MPI does not map it so. This module therefore maps it a
//! second time.

use std::fs;

use memmap2::MmapMut;

pub struct AlignedMapping {
    /// The address range that contains the mapping. Dropping it unmaps the memory.
    _reserved: MmapMut,
    pub address: usize,
    /// The part of the mapping that consists of whole huge pages.
    whole_pages: std::ops::Range<usize>,
    huge_page: usize,
}

impl AlignedMapping {
    /// Map the same memory at an aligned address. Returns `None` if that would not help, or fails.
    pub fn of(address: usize, bytes: usize) -> Option<Self> {
        let huge_page = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let huge_page: usize = huge_page.ok()?.trim().parse().ok()?;
        if bytes < 2 * huge_page {
            return None;
        }
        let offset = file_offset(&fs::read_to_string("/proc/self/maps").ok()?, address, bytes)?;
        let mut reserved = MmapMut::map_anon(bytes + 2 * huge_page).ok()?;
        let start = (reserved.as_mut_ptr() as usize).next_multiple_of(huge_page);
        let aligned = start + offset % huge_page;
        // SAFETY: sysconf only reads. With an old size of 0, mremap leaves the first mapping as it
        // is, and the second replaces only pages of `reserved`.
        let mapped = unsafe {
            let within_page = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::mremap(
                (address - within_page) as *mut libc::c_void,
                0,
                within_page + bytes,
                libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
                aligned - within_page,
            )
        };
        (mapped != libc::MAP_FAILED).then(|| Self {
            _reserved: reserved,
            address: aligned,
            whole_pages: aligned.next_multiple_of(huge_page)
                ..(aligned + bytes) / huge_page * huge_page,
            huge_page,
        })
    }

    /// Ask for huge pages on this thread's NUMA node. Every process with such a mapping then gets them.
    ///
    /// # Safety
    /// The memory is not yet in use: this overwrites some of it.
    pub unsafe fn collapse(&self) {
        let pages = self.whole_pages.clone();
        // SAFETY: the range is mapped, and the caller lets it be written.
        unsafe {
            // The kernel makes a huge page only if some part of it is already allocated.
            for page in pages.clone().step_by(self.huge_page) {
                (page as *mut u8).write_volatile(0);
            }
            // A failure does not matter, because small pages work too.
            libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_COLLAPSE);
        }
    }
}

/// Where `address` lies in its file, if one shared mapping of `maps` holds all the bytes.
fn file_offset(maps: &str, address: usize, bytes: usize) -> Option<usize> {
    maps.lines().find_map(|line| {
        let mut fields = line.split(' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let [start, end, offset] =
            [start, end, fields.next()?].map(|hex| usize::from_str_radix(hex, 16).ok());
        let within = address.checked_sub(start?)?;
        (access == "rw-s" && address + bytes <= end?).then_some(offset? + within)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shared_mapping_that_holds_all_the_bytes_has_an_offset() {
        let maps = "1000-3000 rw-p 00000000 00:00 0\n\
                    3000-8000 rw-s 00020000 00:19 7    /dev/shm/window (deleted)\n";
        assert_eq!(file_offset(maps, 0x4040, 0x3fc0), Some(0x21040));
        assert_eq!(file_offset(maps, 0x4040, 0x3fc1), None);
        assert_eq!(file_offset(maps, 0x1000, 8), None);
    }

    #[test]
    fn the_second_mapping_is_the_same_memory_aligned_as_its_file() {
        const BYTES: usize = 5 << 20;
        const OFFSET: usize = 3 * 4096 + 64;
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len((OFFSET + BYTES) as u64).unwrap();
        // SAFETY: nothing else has the file.
        let mut first = unsafe { MmapMut::map_mut(&file) }.unwrap();
        let Some(second) = AlignedMapping::of(first.as_mut_ptr() as usize + OFFSET, BYTES) else {
            let size = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
            assert_ne!(size.unwrap_or_default(), "2097152\n");
            return crate::skip::skip("this kernel has no transparent huge pages of 2 MiB");
        };
        assert_eq!(second.address % second.huge_page, OFFSET);
        // SAFETY: the memory is unused, and those are its bytes.
        unsafe {
            second.collapse();
            (second.address as *mut u8).write_bytes(7, BYTES);
        }
        drop(second);
        assert!(first[..OFFSET] == [0; OFFSET] && first[OFFSET..] == *vec![7; BYTES]);
    }
}
