//! `+`, `-`, `*` and `/`. Each gives a `Result`, and takes one on either side, so a formula needs few `?`.

use crate::Value;
use std::ops::{Add, Div, Mul, Neg, Sub};
use tensorite_base::Result;

macro_rules! operator {
    ($trait:ident $method:ident, |$x:ident, $number:ident| $number_right:expr, $number_left:expr) => {
        operator!($trait $method: Value<'g>, Value<'g>, |a, b| Value::$method(a, b));
        operator!($trait $method: Value<'g>, Result<Value<'g>>, |a, b| Value::$method(a, b?));
        operator!($trait $method: Result<Value<'g>>, Value<'g>, |a, b| Value::$method(a?, b));
        operator!($trait $method: Value<'g>, f32, |$x, $number| $number_right);
        operator!($trait $method: f32, Value<'g>, |$number, $x| $number_left);
    };
    ($trait:ident $method:ident: $left:ty, $right:ty, |$a:ident, $b:ident| $result:expr) => {
        impl<'g> $trait<$right> for $left {
            type Output = Result<Value<'g>>;

            #[track_caller]
            fn $method(self, $b: $right) -> Self::Output {
                let $a = self;
                $result
            }
        }
    };
}

operator!(Add add, |x, number| x.affine(1.0, number), x.affine(1.0, number));
operator!(Sub sub, |x, number| x.affine(1.0, -number), x.affine(-1.0, number));
operator!(Mul mul, |x, number| x.affine(number, 0.0), x.affine(number, 0.0));
operator!(Div div, |x, number| x.div(x.graph.full(&[], number)?), x.graph.full(&[], number)?.div(x));

impl<'g> Neg for Value<'g> {
    type Output = Result<Value<'g>>;

    #[track_caller]
    fn neg(self) -> Self::Output {
        Value::neg(self)
    }
}
