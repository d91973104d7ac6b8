//! The agent's flags, which `check` takes after its name as well as before it.

use clap::{ArgMatches, Args, Command, Error, FromArgMatches};

use crate::config::Flags;

#[derive(Clone)]
pub struct LaterFlags(ArgMatches);

impl LaterFlags {
    /// Of a flag that is given in both places, the later counts.
    pub fn over(&self, earlier: &Flags) -> Result<Flags, Error> {
        let mut flags = earlier.clone();
        flags.update_from_arg_matches(&self.0)?;
        Ok(flags)
    }
}

impl Args for LaterFlags {
    fn augment_args(command: Command) -> Command {
        // A default would replace a value that was given earlier.
        Flags::augment_args_for_update(command).mut_args(|flag| flag.default_value(None))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LaterFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        self.0 = matches.clone();
        Ok(())
    }
}
