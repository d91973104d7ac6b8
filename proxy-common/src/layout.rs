//! Declaring types that are stored in maps.

/// Declares a key or value of the given size. `Pod` refuses implicit padding,
/// which would make equal keys differ, and allows any bytes that a map may
/// hold, which is why flags and choices are stored as integers.
macro_rules! stored {
    ($size:literal, $(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                bytemuck::Zeroable::zeroed()
            }
        }
    };
}

/// Declares an enum that is stored as a byte, with a name for each variant.
/// An unknown byte reads as the first variant.
macro_rules! coded {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $code:literal as $label:literal,)+
    }) => {
        $(#[$meta])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$variant_meta])* $variant = $code,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            #[inline(always)]
            pub const fn from_code(code: u8) -> Self {
                const FIRST: $name = $name::ALL[0];
                match code {
                    $($code => Self::$variant,)+
                    _ => FIRST,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)+
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
