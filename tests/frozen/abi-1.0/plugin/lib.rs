//! Plain gradient descent, on nothing but the first ABI. It knows no later extension, and offers one that no host knows.

use sconce_abi::*;

const RECORD: &[u8] = b"component\t1.0.0\toptimizer\tfirst-sgd\t0.1.0\t\ta later field\na later line\n";

#[used]
#[unsafe(link_section = "sconce_records")]
static RECORDS: [u8; RECORD.len()] = *RECORD.first_chunk().unwrap();

inventory::submit!(Start(|_| vec![Factory_TO::from_value(Sgd, TD_Opaque)].into()));

struct Sgd;

fn unknown(id: RStr<'_>) -> ROption<Extension> {
    (id == "unheard-of-1").then(|| Extension::new(7u64)).into()
}

impl Factory for Sgd {
    fn kind(&self) -> RStr<'_> {
        "optimizer".into()
    }

    fn name(&self) -> RStr<'_> {
        "first-sgd".into()
    }

    fn schema(&self) -> Outcome<RString> {
        Ok(r#"{"type": "object", "properties": {"lr": {"type": "number", "default": 0.1}}}"#.into()).into()
    }

    fn validate(&self, _: RStr<'_>) -> Outcome<()> {
        Ok(()).into()
    }

    fn create(&self, _: RStr<'_>, _: HostRef) -> Outcome<ComponentRef> {
        Ok(RArc::new(Component_TO::from_value(Sgd, TD_Opaque))).into()
    }

    fn extension(&self, id: RStr<'_>) -> ROption<Extension> {
        unknown(id)
    }
}

impl Component for Sgd {
    fn name(&self) -> RStr<'_> {
        "first-sgd".into()
    }

    fn describe(&self) -> Outcome<RString> {
        Ok("{}".into()).into()
    }

    fn state(&self) -> Outcome<ROption<State>> {
        Ok(ROption::RNone).into()
    }

    fn restore(&self, _: State) -> Outcome<()> {
        Ok(()).into()
    }

    fn extension(&self, id: RStr<'_>) -> Outcome<ROption<Extension>> {
        let own =
            || Extension::new::<Optimizer_TO<'static, RBox<()>>>(Optimizer_TO::from_value(Sgd, TD_Opaque));
        Ok(if id == "optimizer" { ROption::RSome(own()) } else { unknown(id) }).into()
    }
}

/// The first element and the count of a contiguous float32 tensor on the CPU.
fn floats(tensor: &Tensor) -> (*mut f32, usize) {
    let view = tensor.storage.view();
    // SAFETY: a view's shape has `ndim` values.
    let len = (0..view.ndim as usize).map(|dim| unsafe { *view.shape.add(dim) } as usize).product();
    (view.data.wrapping_byte_add(view.byte_offset as usize).cast(), len)
}

impl Optimizer for Sgd {
    fn prepare(&self, _: RSlice<'_, Parameter>) -> Outcome<()> {
        Ok(()).into()
    }

    fn state_per_weight(&self) -> Outcome<usize> {
        Ok(0).into()
    }

    fn abilities(&self) -> Outcome<RString> {
        Ok(r#"["unheard-of"]"#.into()).into()
    }

    fn step(&self, parameters: RSlice<'_, Parameter>, lr: f64, _: f64) -> Outcome<()> {
        for parameter in parameters {
            let ROption::RSome(gradient) = &parameter.gradient else { continue };
            let ((weights, len), (gradient, _)) = (floats(&parameter.value), floats(gradient));
            // SAFETY: both have `len` elements, and nothing else uses them during a step.
            (0..len).for_each(|index| unsafe { *weights.add(index) -= lr as f32 * *gradient.add(index) });
        }
        Ok(()).into()
    }
}
