//! The one error type that crosses the plugin boundary.

use std::fmt;
use std::path::Path;

use sconce_abi as abi;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, whose fault it is, and what to do about it.
///
/// Any standard error converts with `?`, as a [failure](Self::failure).
#[derive(Clone)]
pub struct Error(Box<abi::Error>);

impl Error {
    fn new(bad_input: bool, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self(Box::new(abi::Error { bad_input, message, help: "".into(), option: "".into() }))
    }

    /// The user's config or files are wrong. The command exits with 2.
    pub fn input(message: impl fmt::Display) -> Self {
        Self::new(true, message)
    }

    /// The run failed. The command exits with 1.
    pub fn failure(message: impl fmt::Display) -> Self {
        Self::new(false, message)
    }

    /// An option has a bad value. The host points at `key`, a dotted path, in the config file.
    pub fn option(key: &str, message: impl fmt::Display) -> Self {
        Self::input(message).at_option(key)
    }

    /// A file that the user named cannot be read.
    pub fn reading(path: &Path, cause: impl fmt::Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    /// A file cannot be written.
    pub fn writing(path: &Path, cause: impl fmt::Display) -> Self {
        Self::failure(format!("cannot write {}: {cause}", path.display()))
    }

    /// Says how to put it right.
    #[must_use]
    pub fn with_help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = help.to_string().into();
        self
    }

    /// Names the option at fault.
    #[must_use]
    pub fn at_option(mut self, key: &str) -> Self {
        self.0.option = key.into();
        self
    }

    /// Rewrites the message, to say where or when it happened.
    #[must_use]
    pub fn reword(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        self.0.message = reword(&self.0.message).into();
        self
    }

    /// Whether the user's input is at fault.
    pub fn is_input(&self) -> bool {
        self.0.bad_input
    }

    /// The message, without the help.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// How to put it right.
    pub fn help(&self) -> Option<&str> {
        Some(self.0.help.as_str()).filter(|help| !help.is_empty())
    }

    /// The option at fault.
    pub fn option_key(&self) -> Option<&str> {
        Some(self.0.option.as_str()).filter(|key| !key.is_empty())
    }

    #[doc(hidden)]
    pub fn from_abi(error: abi::Error) -> Self {
        Self(Box::new(error))
    }

    #[doc(hidden)]
    pub fn into_abi(self) -> abi::Error {
        *self.0
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::failure(error)
    }
}

impl From<Error> for Box<dyn std::error::Error + Send + Sync> {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl From<Error> for Box<dyn std::error::Error> {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.help().map_or(Ok(()), |help| write!(f, "\nhelp: {help}"))
    }
}

// `main` prints a returned error with `Debug`, so that form is for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// So that one process can tell another what went wrong.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.is_input(), self.message(), self.0.help.as_str()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (bad_input, message, help) = <(bool, String, String)>::deserialize(deserializer)?;
        Ok(Self::new(bad_input, message).with_help(help))
    }
}
