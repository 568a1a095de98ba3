//! The entry point of a plugin library.

use std::path::Path;

use abi_stable::library::{LibraryError, RootModule, lib_header_from_path};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::sabi_types::VersionStrings;
use abi_stable::{
    StableAbi, declare_root_module_statics, export_root_module, package_version_strings, sabi_trait,
};

use crate::{ComponentRef, Extension, HostRef, Outcome, RBox, ROption, RSlice, RStr, RString, RVec};

/// Makes one named component. Options are JSON objects.
#[sabi_trait]
pub trait Factory: Send + Sync {
    fn kind(&self) -> RStr<'_>;
    fn name(&self) -> RStr<'_>;
    /// The JSON Schema of the options.
    fn schema(&self) -> Outcome<RString>;
    /// Checks the names and types of options, and reads no file.
    fn validate(&self, options: RStr<'_>) -> Outcome<()>;
    fn create(&self, options: RStr<'_>, host: HostRef) -> Outcome<ComponentRef>;
    #[sabi(last_prefix_field)]
    fn extension(&self, id: RStr<'_>) -> ROption<Extension>;
}

pub type FactoryBox = Factory_TO<'static, RBox<()>>;

/// An extension of a [`Factory`]: what its component can be tried with.
#[repr(C)]
#[derive(StableAbi, Default)]
pub struct Example {
    /// Sections of a config, as TOML.
    pub config: RStr<'static>,
    pub files: RVec<ExampleFile>,
}

impl Example {
    pub const ID: &str = "example-1";
}

#[repr(C)]
#[derive(StableAbi)]
pub struct ExampleFile {
    pub path: RStr<'static>,
    pub content: RSlice<'static, u8>,
}

#[repr(C)]
#[derive(StableAbi)]
pub struct LogRecord<'a> {
    /// From 1, an error, to 5, a trace.
    pub level: u8,
    pub target: RStr<'a>,
    pub file: RStr<'a>,
    pub line: u32,
    pub message: RStr<'a>,
}

#[sabi_trait]
pub trait Logger: Send + Sync {
    /// The highest level that anyone listens to; 0 for none.
    fn max_level(&self) -> u8;
    #[sabi(last_prefix_field)]
    fn log(&self, record: &LogRecord<'_>);
}

pub type LoggerBox = Logger_TO<'static, RBox<()>>;

#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = LibraryRef)))]
pub struct Library {
    /// Connects the library's logs to the host, and lists its components.
    #[sabi(last_prefix_field)]
    pub start: extern "C" fn(LoggerBox) -> RVec<FactoryBox>,
}

impl RootModule for LibraryRef {
    declare_root_module_statics! {LibraryRef}
    const BASE_NAME: &'static str = "sconce_plugin";
    const NAME: &'static str = "sconce_plugin";
    const VERSION_STRINGS: VersionStrings = package_version_strings!();
}

/// Loads a plugin library for good, checks its layout and starts it. The error is one line.
pub fn open(path: &Path, logger: LoggerBox) -> Result<RVec<FactoryBox>, String> {
    // `RootModule::load_from_file` would hand back the first library on every later call.
    let library = lib_header_from_path(path).and_then(|header| header.init_root_module::<LibraryRef>());
    match library {
        Ok(library) => Ok(library.start()(logger)),
        Err(LibraryError::AbiInstability(report)) => Err(crate::extension::summarise(&report.to_string())),
        Err(LibraryError::OpenError { err, .. }) => Err(err.to_string()),
        Err(LibraryError::GetSymbolError { .. }) => Err("it has no plugin entry point".to_owned()),
        Err(other) => Err(other.to_string().split_whitespace().take(40).collect::<Vec<_>>().join(" ")),
    }
}

/// What a library does when the host starts it. The SDK submits the one instance to `inventory`.
pub struct Start(pub fn(LoggerBox) -> RVec<FactoryBox>);

inventory::collect!(Start);

/// The entry point of every shared library that links this crate.
#[export_root_module]
fn entry_point() -> LibraryRef {
    extern "C" fn start(logger: LoggerBox) -> RVec<FactoryBox> {
        inventory::iter::<Start>.into_iter().next().map_or_else(RVec::new, |start| start.0(logger))
    }
    Library { start }.leak_into_prefix()
}
