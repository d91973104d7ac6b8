//! Map layouts and logic shared by the kernel programs and the agent.
#![no_std]
