//! `+`, `-`, `*` and `/`, on arrays and references to them. As with values, each gives a `Result` and takes one.

use super::Lazy;
use crate::Result;
use std::ops::{Add, Div, Mul, Neg, Sub};

macro_rules! operators {
    ($($trait:ident $method:ident)+) => {$(
        operators!(@both $trait $method: Lazy);
        operators!(@both $trait $method: &Lazy);
    )+};
    (@both $trait:ident $method:ident: $own:ty) => {
        operators!(@one $trait $method: $own, Lazy, |a, b| Lazy::$method(&a, &b));
        operators!(@one $trait $method: $own, &Lazy, |a, b| Lazy::$method(&a, b));
        operators!(@one $trait $method: $own, Result<Lazy>, |a, b| Lazy::$method(&a, &b?));
        operators!(@one $trait $method: Result<Lazy>, $own, |a, b| Lazy::$method(&a?, &b));
        operators!(@one $trait $method: $own, f32, |a, b| Lazy::$method(&a, &a.evaluator().scalar(b)?));
        operators!(@one $trait $method: f32, $own, |a, b| Lazy::$method(&b.evaluator().scalar(a)?, &b));
    };
    (@one $trait:ident $method:ident: $left:ty, $right:ty, |$a:ident, $b:ident| $result:expr) => {
        impl $trait<$right> for $left {
            type Output = Result<Lazy>;

            #[track_caller]
            fn $method(self, $b: $right) -> Result<Lazy> {
                let $a = self;
                $result
            }
        }
    };
}

operators!(Add add Sub sub Mul mul Div div);

impl Neg for &Lazy {
    type Output = Result<Lazy>;

    #[track_caller]
    fn neg(self) -> Result<Lazy> {
        Lazy::neg(self)
    }
}

impl Neg for Lazy {
    type Output = Result<Lazy>;

    #[track_caller]
    fn neg(self) -> Result<Lazy> {
        Lazy::neg(&self)
    }
}
