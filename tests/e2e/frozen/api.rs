//! A crate's public items as text, read from its source, so that no toolchain changes it.
//!
//! What may grow has a line for each part. What may not, such as an exhaustive enum, has one line for the whole.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Fields, FnArg, ImplItem, Item, Signature, TraitItem, Type, UseTree, Visibility};

/// The items of each module, by its path.
struct Crate(BTreeMap<Vec<String>, Vec<Item>>);

pub fn lines(folder: &Path) -> Vec<String> {
    let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
    let mut source = Crate(BTreeMap::new());
    if !source.read(&folder.join("src/lib.rs"), Vec::new()) {
        return Vec::new();
    }
    let name = manifest.split('"').nth(1).unwrap().replace('-', "_");
    let macros = source.0.values().flatten().filter_map(|item| match item {
        Item::Macro(item) if has(&item.attrs, "macro_export") && !is_hidden(&item.attrs) => Some(item),
        _ => None,
    });
    let rules = macros.flat_map(|item| {
        item.mac
            .tokens
            .clone()
            .into_iter()
            .step_by(5)
            .map(|rule| format!("{}!{}", text(&item.ident), text(&rule)))
    });
    rules
        .chain(source.exports(&[]).into_iter().flat_map(|(name, lines)| under(&name, lines)))
        .map(|line| format!("{name}::{line}"))
        .collect()
}

fn under(name: &str, lines: Vec<String>) -> Vec<String> {
    lines.into_iter().map(|line| format!("{name}{line}")).collect()
}

fn text(tokens: &impl ToTokens) -> String {
    let tight = [
        (" :: ", "::"),
        (" < ", "<"),
        ("< ", "<"),
        (" >", ">"),
        (" ,", ","),
        ("& ", "&"),
        (" : ", ": "),
        ("$ ", "$"),
        (",)", ")"),
    ];
    tight.iter().fold(tokens.to_token_stream().to_string(), |text, (loose, tight)| text.replace(loose, tight))
}

fn has(attributes: &[Attribute], name: &str) -> bool {
    attributes.iter().any(|attribute| attribute.path().is_ident(name))
}

fn is_hidden(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| text(&attribute.meta) == "doc (hidden)")
}

fn is_shown(visibility: &Visibility, attributes: &[Attribute]) -> bool {
    matches!(visibility, Visibility::Public(_)) && !is_hidden(attributes)
}

/// Without the names of its arguments, which no caller sees.
fn signature(signature: &Signature) -> String {
    let inputs = signature.inputs.iter().map(|input| match input {
        FnArg::Receiver(receiver) => text(&receiver.ty),
        FnArg::Typed(typed) => text(&typed.ty),
    });
    let Signature { constness, unsafety, generics, output, .. } = signature;
    let (inputs, bounds) = (Vec::from_iter(inputs).join(", "), text(&generics.where_clause));
    let parts =
        [text(constness), text(unsafety), format!("fn{}({inputs})", text(generics)), text(output), bounds];
    String::from_iter(parts.iter().filter(|part| !part.is_empty()).flat_map(|part| [" ", part]))
}

fn fields(fields: &Fields, in_enum: bool) -> Vec<String> {
    let shown = fields.iter().filter(|field| in_enum || is_shown(&field.vis, &field.attrs));
    shown.map(|field| format!("{}: {}", text(&field.ident), text(&field.ty))).collect()
}

fn whole_or_parts(head: String, parts: Vec<String>, may_grow: bool) -> Vec<String> {
    match may_grow {
        true => parts.iter().map(|part| format!("::{part}")).chain([format!("{head} {{ .. }}")]).collect(),
        false => vec![format!("{head} {{ {} }}", parts.join(", "))],
    }
}

/// Its name, if it is public and is neither a module nor a `use`, and its attributes.
fn public(item: &Item) -> Option<(String, &[Attribute])> {
    macro_rules! of {
        ($($variant:ident)*) => {
            match item {
                $(Item::$variant(item) => (&item.vis, &item.attrs, &item.ident),)*
                Item::Fn(item) => (&item.vis, &item.attrs, &item.sig.ident),
                _ => return None,
            }
        };
    }
    let (visibility, attributes, name) = of!(Struct Enum Trait Type Const Static);
    is_shown(visibility, attributes).then(|| (name.to_string(), &attributes[..]))
}

impl Crate {
    /// False if the whole file is hidden.
    fn read(&mut self, file: &Path, module: Vec<String>) -> bool {
        let syn::File { attrs, items, .. } = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap();
        for item in &items {
            let Item::Mod(syn::ItemMod { ident, content: None, .. }) = item else { continue };
            let places =
                [format!("{ident}.rs"), format!("{ident}/mod.rs")].map(|name| file.with_file_name(name));
            self.read(
                places.iter().find(|place| place.exists()).unwrap(),
                [&module[..], &[ident.to_string()]].concat(),
            );
        }
        self.0.insert(module, items);
        !is_hidden(&attrs)
    }

    /// Each name that a module offers, with its lines.
    fn exports(&self, module: &[String]) -> Vec<(String, Vec<String>)> {
        let exports = |item: &Item| match item {
            Item::Use(item) if is_shown(&item.vis, &item.attrs) => {
                self.follow(module, module.to_vec(), &item.tree)
            }
            Item::Mod(item) if is_shown(&item.vis, &item.attrs) => {
                let inner = self.exports(&[module, &[item.ident.to_string()]].concat());
                vec![(
                    item.ident.to_string(),
                    inner.into_iter().flat_map(|(name, lines)| under(&format!("::{name}"), lines)).collect(),
                )]
            }
            _ => Vec::from_iter(
                public(item)
                    .map(|(name, attributes)| (name.clone(), self.describe(item, attributes, &name, module))),
            ),
        };
        self.0[module].iter().flat_map(exports).collect()
    }

    fn follow(&self, from: &[String], mut path: Vec<String>, tree: &UseTree) -> Vec<(String, Vec<String>)> {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.follow(from, path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().flat_map(|tree| self.follow(from, path.clone(), tree)).collect();
            }
            UseTree::Glob(_) => return self.exports(&path),
            UseTree::Name(used) => (used.ident.to_string(), used.ident.to_string()),
            UseTree::Rename(used) => (used.ident.to_string(), used.rename.to_string()),
        };
        let own = (path != from && self.0.contains_key(&path))
            .then(|| self.exports(&path))
            .into_iter()
            .flatten()
            .find(|(other, _)| *other == name);
        vec![(alias, own.map_or(vec![" is from another crate".to_owned()], |(_, lines)| lines))]
    }

    fn describe(&self, item: &Item, attributes: &[Attribute], name: &str, module: &[String]) -> Vec<String> {
        let may_grow = has(attributes, "non_exhaustive");
        let mut lines = match item {
            Item::Struct(item) => {
                let shown = fields(&item.fields, false);
                let may_grow = may_grow || shown.len() < item.fields.len();
                whole_or_parts(format!(" struct{}", text(&item.generics)), shown, may_grow)
            }
            Item::Enum(item) => {
                let variants = item.variants.iter().filter(|variant| !is_hidden(&variant.attrs));
                let variants = variants.map(|variant| {
                    format!("{}({})", variant.ident, fields(&variant.fields, true).join(", "))
                });
                whole_or_parts(format!(" enum{}", text(&item.generics)), variants.collect(), may_grow)
            }
            Item::Trait(item) => {
                let members = Vec::from_iter(item.items.iter().flat_map(|member| self.members(member)));
                let required = members.iter().filter(|(.., is_required)| *is_required).map(|(name, ..)| name);
                let head = format!(
                    " trait{}: {} requires {:?}",
                    text(&item.generics),
                    text(&item.supertraits),
                    Vec::from_iter(required)
                );
                members.iter().map(|(name, form, _)| format!("::{name}{form}")).chain([head]).collect()
            }
            Item::Fn(item) => return vec![signature(&item.sig)],
            Item::Type(item) => return vec![format!(" type{} = {}", text(&item.generics), text(&item.ty))],
            Item::Const(syn::ItemConst { ty, .. }) | Item::Static(syn::ItemStatic { ty, .. }) => {
                return vec![format!(": {}", text(ty))];
            }
            _ => unreachable!(),
        };
        for derive in attributes.iter().filter(|attribute| attribute.path().is_ident("derive")) {
            let traits = text(&derive.meta.require_list().unwrap().tokens);
            lines.extend(
                traits.split(", ").map(|path| format!(" impl {}", path.rsplit("::").next().unwrap())),
            );
        }
        lines.extend(self.implementations(name, module));
        lines
    }

    /// A name, a form, and whether it has no default. A macro's methods count as the trait's.
    fn members(&self, member: &TraitItem) -> Vec<(String, String, bool)> {
        match member {
            TraitItem::Fn(item) if !is_hidden(&item.attrs) => {
                vec![(text(&item.sig.ident), signature(&item.sig), item.default.is_none())]
            }
            TraitItem::Const(item) => {
                vec![(text(&item.ident), format!(": {}", text(&item.ty)), item.default.is_none())]
            }
            TraitItem::Type(item) if !is_hidden(&item.attrs) => {
                vec![(text(&item.ident), format!(" type: {}", text(&item.bounds)), true)]
            }
            TraitItem::Macro(call) => {
                let body = self.0.values().flatten().find_map(|item| match item {
                    Item::Macro(item) if item.ident.as_ref() == call.mac.path.get_ident() => {
                        item.mac.tokens.clone().into_iter().nth(3)
                    }
                    _ => None,
                });
                let expanded: syn::ItemTrait =
                    syn::parse_str(&format!("trait T {}", text(&body).replace("$crate::", ""))).unwrap();
                expanded.items.iter().flat_map(|member| self.members(member)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Those of the type `name` of `home`, but not of a namesake in another module.
    fn implementations(&self, name: &str, home: &[String]) -> Vec<String> {
        let has_namesake = |items: &[Item]| {
            items.iter().any(|item| matches!(item, Item::Struct(item) if item.ident == name))
        };
        let modules = self.0.iter().filter(|(module, items)| *module == home || !has_namesake(items));
        let mut lines = Vec::new();
        for item in modules.flat_map(|(_, items)| items) {
            let Item::Impl(block) = item else { continue };
            let Type::Path(path) = &*block.self_ty else { continue };
            let Some(own) = path.path.segments.last().filter(|own| own.ident == name) else { continue };
            let prefix = text(&own.arguments);
            lines.extend(
                block.trait_.iter().filter_map(|(_, path, _)| {
                    Some(format!("{prefix} impl {}", text(path.segments.last()?)))
                }),
            );
            lines.extend(block.items.iter().filter_map(|member| match member {
                ImplItem::Fn(item) if is_shown(&item.vis, &item.attrs) => {
                    Some(format!("{prefix}::{}{}", item.sig.ident, signature(&item.sig)))
                }
                ImplItem::Const(item) if is_shown(&item.vis, &item.attrs) => {
                    Some(format!("{prefix}::{}: {}", item.ident, text(&item.ty)))
                }
                _ => None,
            }));
        }
        lines
    }
}
