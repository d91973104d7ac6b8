//! Map values, which other CPUs and the agent may be changing.

use core::arch::asm;
use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::{atomic_cxchg, atomic_xadd};
use core::ptr::{self, NonNull};

use aya_ebpf::helpers::generated::{bpf_spin_lock, bpf_spin_unlock};
use bytemuck::Pod;
use proxy_common::fast::RecordSlot;
use proxy_common::flow::{Bucket, Form};

use super::kernel;

/// A value in a map. It is copied in and out, changed atomically, or held under its
/// lock. Any bytes are a valid `T`, so a torn copy is a wrong value at worst.
#[derive(Clone, Copy)]
pub struct Shared<T>(NonNull<T>);

impl<T> Shared<T> {
    #[inline(always)]
    pub(super) const fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T: Pod> Shared<T> {
    /// # Safety
    /// `value` is null, or valid until the program returns.
    #[inline(always)]
    pub(super) unsafe fn new(value: *mut T) -> Option<Self> {
        NonNull::new(value).map(Self)
    }

    #[inline(always)]
    pub fn read(self) -> T {
        // SAFETY: the value is valid, and any bytes are a `T`.
        unsafe { self.0.read() }
    }

    /// As [`Self::read`], with no copy on the stack.
    #[inline(always)]
    pub fn read_into(self, copy: &mut T) {
        // SAFETY: as for `read`, and a mutable reference overlaps nothing.
        unsafe { ptr::copy_nonoverlapping(self.0.as_ptr(), copy, 1) }
    }

    #[inline(always)]
    pub fn write(self, value: &T) {
        // SAFETY: the value is valid, and no reference into a map is ever handed out.
        unsafe { ptr::copy_nonoverlapping(value, self.0.as_ptr(), 1) }
    }

    /// As [`copy`].
    #[inline(always)]
    pub fn copy_to(self, to: &mut T) {
        // SAFETY: the value is valid.
        unsafe { copy_words(to, self.0.as_ptr()) }
    }

    /// As [`copy`].
    #[inline(always)]
    pub fn copy_from(self, from: &T) {
        // SAFETY: as above.
        unsafe { copy_words(self.0.as_ptr(), from) }
    }

    /// The field that `pick` names.
    #[inline(always)]
    pub fn field<F>(self, pick: impl FnOnce(&T) -> &F) -> Shared<F> {
        // SAFETY: the reference only serves to compute an address, and the verifier
        // checks that this lies within the value.
        Shared(NonNull::from_ref(pick(unsafe { self.0.as_ref() })))
    }
}

macro_rules! atomics {
    ($($word:ty),+) => {$(
        impl Shared<$word> {
            /// Relaxed, and never torn.
            #[inline(always)]
            pub fn load(self) -> $word {
                // SAFETY: the word is valid and aligned.
                unsafe { self.0.read_volatile() }
            }

            /// Relaxed, and never torn.
            #[inline(always)]
            pub fn store(self, value: $word) {
                // SAFETY: as above.
                unsafe { self.0.write_volatile(value) }
            }

            /// Returns the value before. Sequentially consistent.
            #[inline(always)]
            pub fn add(self, amount: $word) -> $word {
                // SAFETY: as above.
                unsafe { atomic_xadd::<$word, $word, { SeqCst }>(self.0.as_ptr(), amount) }
            }

            /// Stores `new` if the value is `old`, and says whether it was. Sequentially consistent.
            #[inline(always)]
            pub fn exchange(self, old: $word, new: $word) -> bool {
                // SAFETY: as above.
                unsafe { atomic_cxchg::<$word, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new).1 }
            }
        }
    )+};
}

atomics!(u32, u64);

impl Shared<Bucket> {
    /// The tags of one form, without the lock. A flow that is there throughout is among them.
    #[inline(always)]
    pub fn tags(self, form: Form) -> [u64; 2] {
        let tags = self
            .field(|bucket| &bucket.tags[form as usize])
            .0
            .cast::<u64>();
        // SAFETY: they are two aligned words.
        unsafe { [tags.read_volatile(), tags.add(1).read_volatile()] }
    }
}

macro_rules! lockable {
    ($($value:ty),+) => {$(
        impl Shared<$value> {
            /// The verifier refuses any call in `work`, so all that it uses must be inlined.
            #[inline(always)]
            pub fn locked<R>(self, work: impl FnOnce(&mut $value) -> R) -> R {
                let value = self.0.as_ptr();
                // SAFETY: the lock makes the reference exclusive.
                unsafe {
                    bpf_spin_lock((&raw mut (*value).lock).cast());
                    let result = work(&mut *value);
                    bpf_spin_unlock((&raw mut (*value).lock).cast());
                    result
                }
            }
        }
    )+};
}

lockable!(Bucket, RecordSlot);

/// Copies word by word. The compiler would read all of a large value first, onto the stack.
#[inline(always)]
pub fn copy<T: Pod>(to: &mut T, from: &T) {
    // SAFETY: both are references, and a mutable one overlaps nothing.
    unsafe { copy_words(to, from) }
}

/// # Safety
/// Both are valid.
#[inline(always)]
unsafe fn copy_words<T: Pod>(to: *mut T, from: *const T) {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    for word in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: the word lies within both values, and is aligned.
        unsafe {
            (to.cast::<u64>().add(word))
                .write_volatile(from.cast::<u64>().add(word).read_volatile())
        }
    }
}

/// Reads before this point happen before those after it.
#[inline(always)]
pub fn read_barrier() {
    if kernel::REORDERS_READS.load() != 0 {
        // BPF has no barrier instruction, but an atomic that returns a value is one.
        let mut word = 0_u64;
        // SAFETY: the word is on the stack. The compiler would drop an unused result.
        unsafe {
            asm!(
                "{value} = atomic_fetch_add((u64 *)({word} + 0), {value})",
                word = in(reg) &raw mut word,
                value = inout(reg) 0_u64 => _,
            );
        }
    }
    // SAFETY: it only stops the compiler, and the verifier removes it. With no
    // instruction at all, the kernel would refuse the line information.
    unsafe { asm!("goto +0", options(nostack, preserves_flags)) }
}
