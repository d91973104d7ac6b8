//! Functions that the verifier checks once, on their own.
//!
//! An ordinary function is checked again on every path that reaches it, which
//! multiplies. An exported one is checked once against its signature, which may
//! only hold integers, the context, and pointers that could be null.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use proxy_common::counters::{Ending, Reply};
use proxy_common::flow::{Form, Insertion};
use proxy_common::opening::Phase;
use proxy_common::report::Outcome;
use proxy_common::time::Moment;

use super::skb::{Skb, Verdict};
use super::xdp::Frame;

/// Declares such a function, behind an ordinary Rust signature. Its name must
/// be unique in the crate, and it must use every argument.
macro_rules! subprogram {
    ($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $ty:ty),* $(,)?) -> $result:ty $body:block) => {
        $(#[$meta])*
        #[inline(always)]
        #[expect(unsafe_code, reason = "see `sys::subprogram`")]
        $vis fn $name($($arg: $ty),*) -> $result {
            use $crate::sys::subprogram::{Argument, Word};

            #[inline(always)]
            fn body($($arg: $ty),*) -> $result $body

            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $name($($arg: <$ty as Argument>::Raw),*) -> u32 {
                // SAFETY: the only caller is below, and passes `into_raw`.
                $(let Some($arg) = (unsafe { <$ty as Argument>::from_raw($arg) }) else { return 0 };)*
                body($($arg),*).into_word()
            }

            Word::from_word($name($(Argument::into_raw($arg)),*))
        }
    };
}

/// A value that travels as an integer.
pub trait Word {
    fn into_word(self) -> u32;
    fn from_word(word: u32) -> Self;
}

/// Implements [`Word`] and [`Argument`] from a type's two conversions.
macro_rules! word {
    ($ty:ty, |$value:ident| $into:expr, |$word:ident| $from:expr) => {
        impl $crate::sys::subprogram::Word for $ty {
            #[inline(always)]
            fn into_word(self) -> u32 {
                let $value = self;
                $into
            }

            #[inline(always)]
            fn from_word($word: u32) -> Self {
                $from
            }
        }

        #[expect(unsafe_code, reason = "a word is safe to make from any integer")]
        impl $crate::sys::subprogram::Argument for $ty {
            type Raw = u32;

            #[inline(always)]
            fn into_raw(self) -> u32 {
                $crate::sys::subprogram::Word::into_word(self)
            }

            #[inline(always)]
            unsafe fn from_raw(raw: u32) -> Option<Self> {
                Some($crate::sys::subprogram::Word::from_word(raw))
            }
        }
    };
}

word!((), |_unit| 0, |_word| ());
word!(u32, |value| value, |word| word);
word!(bool, |value| value.into(), |word| word != 0);
word!(Moment, |moment| moment.millis, |millis| Self { millis });
word!(Verdict, |verdict| verdict as u32, |word| match word {
    0 => Self::Next,
    2 => Self::Redirect,
    _ => Self::Drop,
});

/// Implements [`Word`] for enums that have `from_code`.
macro_rules! coded_words {
    ($($ty:ty),+) => {$(
        word!($ty, |value| value as u32, |word| Self::from_code(word as u8));
    )+};
}

coded_words!(Ending, Form, Insertion, Outcome, Phase, Reply);

/// For values below `u32::MAX`.
impl<T: Word> Word for Option<T> {
    #[inline(always)]
    fn into_word(self) -> u32 {
        self.map_or(0, |value| value.into_word() + 1)
    }

    #[inline(always)]
    fn from_word(word: u32) -> Self {
        word.checked_sub(1).map(T::from_word)
    }
}

pub trait Argument: Sized {
    type Raw;

    fn into_raw(self) -> Self::Raw;

    /// # Safety
    /// `raw` comes from `into_raw`, in a call that has not returned.
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self>;
}

/// Implements [`Argument`] for a pointer type from its two conversions.
macro_rules! argument {
    ([$($generics:tt)*] $ty:ty as $raw_ty:ty, |$value:ident| $into:expr, |$raw:ident| $from:expr) => {
        impl<$($generics)*> Argument for $ty {
            type Raw = $raw_ty;

            #[inline(always)]
            fn into_raw(self) -> Self::Raw {
                let $value = self;
                $into
            }

            #[inline(always)]
            unsafe fn from_raw($raw: Self::Raw) -> Option<Self> {
                $from
            }
        }
    };
}

argument!([] Skb as *mut __sk_buff, |skb| skb.0, |raw| Some(Self(raw)));
argument!([] Frame as *mut xdp_md, |frame| frame.0, |raw| Some(Self(raw)));
argument!([T] & T as *const T, |value| value, |raw| {
    // SAFETY: the pointer is the caller's reference, which outlives the call.
    unsafe { raw.as_ref() }
});
argument!([T] &mut T as *mut T, |value| value, |raw| {
    // SAFETY: as above.
    unsafe { raw.as_mut() }
});
