//! Binds a loaded NCCL's calls of its own entry points to its own code.
//!
//! NCCL makes those calls through the dynamic linker. With another library of the same names in the process, such as
//! nccl-stub's drop-in, they would go there. `RTLD_DEEPBIND` is no answer: the program may have loaded NCCL already,
//! as JAX does, and the flag would also take NCCL off the program's `malloc`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{io, ptr, slice};

use object::NativeEndian as ENDIAN;
use object::elf::{self, Dyn64, Rela64, Sym64};
use object::read::elf::{Dyn, Rela, Sym};

/// A library as the system's loader has mapped it.
struct Image {
    base: usize,
    /// The address of its dynamic section.
    dynamic: usize,
    /// The addresses that the system's loader has made read-only after filling them in.
    sealed: Range<usize>,
}

/// Rebinds the library that has code at `address`. NVIDIA builds NCCL for 64-bit machines only.
///
/// # Safety
/// That library is never unloaded.
pub(super) unsafe fn bind_to_itself(address: usize) -> io::Result<()> {
    /// One thread must not seal a page while another writes to it.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(image) = Image::holding(address) else { return Ok(()) };
    if cfg!(not(target_pointer_width = "64")) {
        return Ok(());
    }
    // SAFETY: the system's loader has already followed each of these tables, and has written each of these slots.
    unsafe {
        let symbols = image.table::<Sym64<ENDIAN>>(elf::DT_SYMTAB);
        let names = image.table::<u8>(elf::DT_STRTAB);
        let calls = image.relocations(elf::DT_JMPREL, elf::DT_PLTRELSZ);
        let others = image.relocations(elf::DT_RELA, elf::DT_RELASZ);
        for relocation in calls.iter().chain(others) {
            let symbol = &*symbols.add(relocation.r_sym(ENDIAN, false) as usize);
            if symbol.st_type() != elf::STT_FUNC || symbol.is_undefined(ENDIAN) {
                continue;
            }
            let name = CStr::from_ptr(names.add(symbol.st_name(ENDIAN) as usize).cast()).to_bytes();
            if name.starts_with(b"nccl") || name.starts_with(b"pnccl") {
                let slot = image.base + relocation.r_offset(ENDIAN) as usize;
                image.store(slot, image.base + symbol.st_value(ENDIAN) as usize)?;
            }
        }
    }
    Ok(())
}

impl Image {
    /// The loaded library that has `address` in one of its segments.
    fn holding(address: usize) -> Option<Self> {
        struct Query {
            address: usize,
            found: Option<Image>,
        }
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _size: usize, query: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid record, and `query` is the local below.
            let (info, query) = unsafe { (&*info, &mut *query.cast::<Query>()) };
            // SAFETY: the record says how many headers there are.
            let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let base = info.dlpi_addr as usize;
            if !segments(headers, base, libc::PT_LOAD).any(|segment| segment.contains(&query.address)) {
                return 0;
            }
            let sealed = segments(headers, base, libc::PT_GNU_RELRO).next().unwrap_or_default();
            query.found = segments(headers, base, libc::PT_DYNAMIC).next().map(|dynamic| Image {
                base,
                dynamic: dynamic.start,
                sealed,
            });
            1
        }
        let mut query = Query { address, found: None };
        // SAFETY: `visit` reads its last argument as this query, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut query).cast()) };
        query.found
    }

    /// The value of `tag` in the dynamic section, or 0.
    fn value(&self, tag: elf::DynamicTag) -> usize {
        let first = ptr::with_exposed_provenance::<Dyn64<ENDIAN>>(self.dynamic);
        // SAFETY: the section is mapped, and ends with a null tag.
        let entries = (0..).map(|index| unsafe { &*first.add(index) });
        let mut entries = entries.take_while(|entry| entry.d_tag(ENDIAN) != elf::DT_NULL);
        entries.find(|entry| entry.d_tag(ENDIAN) == tag).map_or(0, |entry| entry.d_val(ENDIAN) as usize)
    }

    fn table<T>(&self, tag: elf::DynamicTag) -> *const T {
        // glibc turns these offsets into addresses, and musl leaves them.
        let value = self.value(tag);
        ptr::with_exposed_provenance(if value < self.base { self.base + value } else { value })
    }

    fn relocations(&self, table: elf::DynamicTag, size: elf::DynamicTag) -> &[Rela64<ENDIAN>] {
        // SAFETY: the table is mapped and has that size, which is 0 where there is none.
        unsafe { slice::from_raw_parts(self.table(table), self.value(size) / size_of::<Rela64<ENDIAN>>()) }
    }

    /// Writes `value` to `slot`, even if the slot's page is sealed.
    ///
    /// # Safety
    /// `slot` is the address of a pointer in this library, for which `value` is right.
    unsafe fn store(&self, slot: usize, value: usize) -> io::Result<()> {
        debug_assert!(slot.is_multiple_of(align_of::<AtomicUsize>()));
        // SAFETY: the caller's promise. The slot is written atomically because NCCL's threads may be calling through it.
        let word = unsafe { &*ptr::with_exposed_provenance::<AtomicUsize>(slot) };
        if word.load(Ordering::Relaxed) == value {
            return Ok(());
        }
        // SAFETY: the call has no pointers.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = slot / page_size * page_size;
        // The loader leaves the last page writable if the sealed part ends inside it.
        let is_sealed = self.sealed.contains(&slot) && page + page_size <= self.sealed.end;
        if is_sealed {
            // SAFETY: the page holds only data, and stays readable.
            unsafe { protect(page, page_size, libc::PROT_READ | libc::PROT_WRITE) }?;
        }
        word.store(value, Ordering::Relaxed);
        if is_sealed {
            // SAFETY: the page was read-only before.
            unsafe { protect(page, page_size, libc::PROT_READ) }?;
        }
        Ok(())
    }
}

#[cfg(target_pointer_width = "64")]
type ProgramHeader = libc::Elf64_Phdr;
#[cfg(not(target_pointer_width = "64"))]
type ProgramHeader = libc::Elf32_Phdr;

/// The addresses of a library's segments of one `kind`. The library is mapped at `base`.
fn segments(headers: &[ProgramHeader], base: usize, kind: u32) -> impl Iterator<Item = Range<usize>> {
    headers.iter().filter(move |header| header.p_type == kind).map(move |header| {
        let start = base + header.p_vaddr as usize;
        start..start + header.p_memsz as usize
    })
}

/// Changes what may be done with one page.
///
/// # Safety
/// Nothing uses the page in a way that `access` forbids.
unsafe fn protect(page: usize, page_size: usize, access: c_int) -> io::Result<()> {
    debug_assert!(page.is_multiple_of(page_size));
    // SAFETY: the caller's promise.
    let code = unsafe { libc::mprotect(page as *mut c_void, page_size, access) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
