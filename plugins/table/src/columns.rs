//! Decides what each column of a file is for.

use sconce_data::{Plan, Role, find_column};
use sconce_plugin::options::suggest;
use sconce_plugin::{Error, Result};

use crate::features::{Encoding, Feature};
use crate::options::{Options, SplitBy};

/// What is wanted of one file.
pub struct Wanted<'a> {
    pub options: &'a Options,
    /// The inputs, once they are fitted. From then on, other columns are not read.
    pub features: Option<&'a [Feature]>,
    pub target: bool,
    /// Whether the file is the one that gets split.
    pub split: bool,
}

impl Options {
    /// The id column in `header`.
    pub fn id_column<S: AsRef<str>>(&self, header: &[S]) -> Option<usize> {
        match &self.id {
            Some(id) => find_column(header, id),
            None => ["id", "Unnamed: 0"].into_iter().find_map(|name| self.unclaimed(header, name)),
        }
    }

    /// The split column in `header`.
    pub fn split_column<S: AsRef<str>>(&self, header: &[S]) -> Option<usize> {
        match &self.split {
            Some(SplitBy::Column(name)) => find_column(header, name),
            Some(SplitBy::Fractions(_)) => None,
            None => self.unclaimed(header, "split"),
        }
    }

    /// The column `name`, unless an option gives it a use.
    fn unclaimed<S: AsRef<str>>(&self, header: &[S], name: &str) -> Option<usize> {
        let mut claims = self
            .features
            .iter()
            .flatten()
            .chain(&self.exclude)
            .chain(&self.categorical)
            .chain([&self.target]);
        find_column(header, name)
            .filter(|&column| claims.all(|claim| find_column(header, claim) != Some(column)))
    }
}

impl Plan for Wanted<'_> {
    fn expected(&self) -> Vec<&str> {
        let features = self.features.into_iter().flatten().map(|feature| feature.name.as_str());
        features.chain([self.options.target.as_str()]).collect()
    }

    fn roles(&self, header: &[String]) -> Result<Vec<Role>> {
        let options = self.options;
        let require = |key: &str, name: &str| {
            find_column(header, name).ok_or_else(|| {
                Error::option(key, format!("has no column `{name}`")).with_help(suggest(name, header))
            })
        };
        let target = self.target.then(|| require("target", &options.target)).transpose()?;
        let others =
            if self.features.is_some() || options.features.is_some() { Role::Skip } else { Role::Infer };
        let mut roles = vec![others; header.len()];

        if let Some(features) = self.features {
            for Feature { name, encoding } in features {
                let column = require("", name)
                    .map_err(|error| error.reword(|text| format!("{text}, which the model needs")))?;
                roles[column] =
                    if matches!(encoding, Encoding::OneHot(_)) { Role::Category } else { Role::Number };
            }
        } else {
            // An unnamed first column is pandas' index. Beside another id it is still no input: it may give the order away.
            if let Some(index) = options
                .unclaimed(header, "Unnamed: 0")
                .filter(|index| options.id_column(header) != Some(*index))
            {
                sconce_plugin::tracing::warn!(
                    "the unnamed first column is taken for a row index and left out; `features` can list it as `Unnamed: 0`"
                );
                roles[index] = Role::Skip;
            }
            let features = options.features.as_deref().unwrap_or_default();
            let lists = [
                ("features", features, Role::Infer),
                ("categorical", &options.categorical, Role::Category),
                ("exclude", &options.exclude, Role::Skip),
            ];
            for (key, names, role) in lists {
                for name in names {
                    let column = require(key, name)?;
                    if Some(column) == target {
                        return Err(Error::option(
                            key,
                            format!("has `{name}` as its target, so `{key}` cannot list it"),
                        ));
                    }
                    roles[column] = role;
                }
            }
            options.id.iter().try_for_each(|id| require("id", id).map(drop))?;
        }

        if let (true, Some(SplitBy::Column(name))) = (self.split, &options.split) {
            require("split", name)?;
        }
        let split = options.split_column(header).filter(|_| self.split);
        for column in [target, split, options.id_column(header)].into_iter().flatten() {
            roles[column] = Role::Text;
        }
        Ok(roles)
    }
}
