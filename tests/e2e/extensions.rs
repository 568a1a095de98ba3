//! How an interface that was not in the ABI reaches a caller.

use abi_stable::StableAbi;
use sconce_plugin::{Extension, Handle, Optimizer, Schedule};

use crate::lab::assert_has;

#[repr(C)]
#[derive(StableAbi, Debug, PartialEq)]
struct Period {
    steps: u64,
}

mod other_version {
    #[repr(C)]
    #[derive(super::StableAbi, Debug)]
    pub struct Period {
        steps: f32,
    }
}

struct Cyclic;

impl Schedule for Cyclic {
    fn lr_at(&self, step: u64) -> f64 {
        (step % 7) as f64
    }

    fn extension(&self, id: &str) -> Option<Extension> {
        (id == "period-1").then(|| Extension::new(Period { steps: 7 }))
    }
}

#[test]
fn an_extension_is_found_by_its_id_and_checked_by_its_layout() {
    let schedule = Handle::<dyn Schedule>::new("cyclic", Box::new(Cyclic)).unwrap();
    assert_eq!(schedule.extension("period-1").unwrap(), Some(Period { steps: 7 }));
    assert_eq!(schedule.extension::<Period>("period-2").unwrap(), None);
    let error = schedule.extension::<other_version::Period>("period-1").unwrap_err();
    assert_has(error.message(), &["`period-1`", "`cyclic`", "layout"]);
    assert!(error.message().len() < 200, "{error}");
    assert!(Handle::<dyn Optimizer>::from_abi(schedule.to_abi()).is_err());
}
