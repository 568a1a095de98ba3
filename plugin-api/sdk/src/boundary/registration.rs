//! How components make themselves known: to `inventory` for loading, and to a link section for discovery.

use sconce_abi::{self as abi, Outcome, ROption, RStr, RString, RVec};
use serde_json::Value;

use super::{Exported, Kind, answer, logs, panics};
use crate::{Component, Context, Result, options};

/// Makes a component available by name.
///
/// `register!(Optimizer, "lion", Lion)` takes the trait of its kind, its name, and a type that implements
/// that trait and [`Component`]. `aliases = "one,two"` may follow. A library can register any number. In a
/// program that uses the `sconce` library, the same line registers a component of the program's own.
#[macro_export]
macro_rules! register {
    ($kind:ident, $name:literal, $component:ty) => {
        $crate::register!($kind, $name, $component, aliases = "");
    };
    ($kind:ident, $name:literal, $component:ty, aliases = $aliases:literal) => {
        $crate::internal::inventory::submit! {
            $crate::internal::Registration::new::<dyn $crate::$kind, $component>(
                $name,
                env!("CARGO_PKG_VERSION"),
                $aliases,
                |options, context| {
                    let options = $crate::options::parse(options)?;
                    let component = <$component as $crate::Component>::new(options, context)?;
                    Ok($crate::internal::Registration::share::<dyn $crate::$kind>($name, Box::new(component)))
                },
            )
        }
        $crate::record!(
            "component",
            $crate::internal::abi::VERSION,
            <dyn $crate::$kind as $crate::Kind>::NAME,
            $name,
            env!("CARGO_PKG_VERSION"),
            $aliases
        );
    };
}

/// Writes one line into the section that `sconce_abi::RECORD_SECTION` names.
#[doc(hidden)]
#[macro_export]
macro_rules! record {
    ($($field:expr),*) => {
        const _: () = {
            const FIELDS: &[&str] = &[$($field),*];
            #[used]
            #[unsafe(link_section = "sconce_records")]
            static RECORD: [u8; $crate::internal::joined_len(FIELDS)] = $crate::internal::join(FIELDS);
        };
    };
}

/// The length of [`join`]'s result.
pub const fn joined_len(fields: &[&str]) -> usize {
    match fields {
        [] => 0,
        [first, rest @ ..] => first.len() + 1 + joined_len(rest),
    }
}

/// `fields` as one tab-separated line.
pub const fn join<const N: usize>(fields: &[&str]) -> [u8; N] {
    let mut line = [b'\t'; N];
    let (mut field, mut at) = (0, 0);
    while field < fields.len() {
        let bytes = fields[field].as_bytes();
        let mut index = 0;
        while index < bytes.len() {
            assert!(bytes[index].is_ascii_graphic(), "a component's name must be ASCII, without spaces");
            line[at + index] = bytes[index];
            index += 1;
        }
        (field, at) = (field + 1, at + bytes.len() + 1);
    }
    line[N - 1] = b'\n';
    line
}

/// One use of [`register!`].
#[allow(missing_docs)]
pub struct Registration {
    pub kind: &'static str,
    pub name: &'static str,
    pub version: &'static str,
    pub aliases: &'static str,
    example: (&'static str, &'static [(&'static str, &'static [u8])]),
    schema: fn() -> Value,
    validate: fn(&Value) -> Result<()>,
    create: fn(&Value, &Context) -> Result<abi::ComponentRef>,
}

inventory::collect!(Registration);

/// The components that are linked into this library or program.
pub fn registered() -> impl Iterator<Item = &'static Registration> {
    inventory::iter::<Registration>.into_iter()
}

#[allow(missing_docs)]
impl Registration {
    pub const fn new<K: Kind + ?Sized, C: Component>(
        name: &'static str,
        version: &'static str,
        aliases: &'static str,
        create: fn(&Value, &Context) -> Result<abi::ComponentRef>,
    ) -> Self {
        let validate = |options: &Value| options::parse::<C::Options>(options).map(drop);
        Self {
            kind: K::NAME,
            name,
            version,
            aliases,
            example: (C::EXAMPLE, C::EXAMPLE_FILES),
            schema: options::schema_of::<C::Options>,
            validate,
            create,
        }
    }

    pub fn share<K: Kind + ?Sized>(name: &str, component: Box<K>) -> abi::ComponentRef {
        Exported::share(name, component)
    }

    pub fn factory(&'static self) -> abi::FactoryBox {
        abi::Factory_TO::from_value(Factory(self), abi::TD_Opaque)
    }
}

struct Factory(&'static Registration);

impl abi::Factory for Factory {
    fn kind(&self) -> RStr<'_> {
        self.0.kind.into()
    }

    fn name(&self) -> RStr<'_> {
        self.0.name.into()
    }

    fn schema(&self) -> Outcome<RString> {
        answer(self.0.kind, self.0.name, "schema", || Ok((self.0.schema)().to_string().into()))
    }

    fn validate(&self, options: RStr<'_>) -> Outcome<()> {
        answer(self.0.kind, self.0.name, "validate", || (self.0.validate)(&serde_json::from_str(&options)?))
    }

    fn create(&self, options: RStr<'_>, host: abi::HostRef) -> Outcome<abi::ComponentRef> {
        answer(self.0.kind, self.0.name, "new", || {
            (self.0.create)(&serde_json::from_str(&options)?, &Context::from_abi(host)?)
        })
    }

    fn extension(&self, id: RStr<'_>) -> ROption<abi::Extension> {
        let (config, files) = self.0.example;
        let file = |&(path, content): &(&'static str, &'static [u8])| abi::ExampleFile {
            path: path.into(),
            content: content.into(),
        };
        let example = || abi::Example { config: config.into(), files: files.iter().map(file).collect() };
        (id == abi::Example::ID).then(|| abi::Extension::new(example())).into()
    }
}

fn start(logger: abi::LoggerBox) -> RVec<abi::FactoryBox> {
    // A program may open one library for each of its trainers; only the first sets it up.
    if tracing::subscriber::set_global_default(logs::Forwarder(logger)).is_ok() {
        panics::silence_caught();
    }
    registered().map(Registration::factory).collect()
}

inventory::submit!(abi::Start(start));
