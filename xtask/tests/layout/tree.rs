//! Reads a crate's modules: what each defines, imports and mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree, Visibility};

/// A path's segments. A module's own path starts at the crate's root, which has none.
pub type Segments = Vec<String>;

pub type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub struct Module {
    pub defined: BTreeSet<String>,
    /// What `use` brings into scope, by the name that it has here.
    pub imported: BTreeMap<String, Segments>,
    pub globs: Vec<Segments>,
    /// Every path in the code. A re-export is not one: it only gives an item a second name.
    pub mentioned: BTreeSet<Segments>,
}

/// The modules of the crate whose root is `file`, without those that only its unit tests have.
pub fn read(file: &Path) -> Result<Modules> {
    let mut modules = Modules::new();
    let dir = file.parent().context("a crate's root is in a folder")?;
    add(&mut modules, Vec::new(), &parse(file)?, dir)?;
    Ok(modules)
}

fn parse(file: &Path) -> Result<Vec<Item>> {
    let read = || anyhow::Ok(syn::parse_file(&fs::read_to_string(file)?)?.items);
    read().with_context(|| format!("cannot read {}", file.display()))
}

/// `dir` holds the files of the module's children.
fn add(modules: &mut Modules, path: Segments, items: &[Item], dir: &Path) -> Result<()> {
    let mut module = Module::default();
    for item in items {
        match item {
            Item::Mod(child) if is_for_tests(&child.attrs) => {}
            Item::Mod(child) => add_child(modules, &path, child, dir)?,
            item => {
                module.defined.extend(name_of(item));
                module.visit_item(item);
            }
        }
    }
    modules.insert(path, module);
    Ok(())
}

fn add_child(modules: &mut Modules, parent: &[String], child: &ItemMod, dir: &Path) -> Result<()> {
    let name = child.ident.to_string();
    let dir = dir.join(&name);
    let path = [parent, &[name]].concat();
    let file = dir.with_extension("rs");
    match &child.content {
        Some((_, items)) => add(modules, path, items, &dir),
        None if file.exists() => add(modules, path, &parse(&file)?, &dir),
        None => add(modules, path, &parse(&dir.join("mod.rs"))?, &dir),
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && (attribute.parse_args::<syn::Ident>()).is_ok_and(|condition| condition == "test")
    })
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Module {
    fn import(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(path.clone(), tree, is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        // Calling a trait's method does not name the trait, so its import has to count.
        if !is_reexport {
            self.mentioned.insert(path.clone());
        }
        let alias = alias.or_else(|| path.last().cloned());
        self.imported.extend(alias.map(|alias| (alias, path)));
    }

    /// A macro's arguments have no grammar, so this takes whatever looks like a path.
    fn scan(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut punctuation = String::new();
        for token in tokens {
            match token {
                TokenTree::Punct(mark) => {
                    punctuation.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name) if punctuation == "::" => path.push(name.to_string()),
                TokenTree::Ident(_) if punctuation == "." => {}
                TokenTree::Ident(name) => {
                    self.mentioned.insert(path);
                    path = vec![name.to_string()];
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Literal(_) => {}
            }
            punctuation.clear();
        }
        self.mentioned.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_for_tests(&item.attrs) {
            let is_reexport = !matches!(item.vis, Visibility::Inherited);
            self.import(Vec::new(), &item.tree, is_reexport);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|step| step.ident.to_string());
        self.mentioned.insert(segments.collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }
}
