"""Formulas in families whose members are equal or nearly so. A and B stand for two small positive integers."""

FAMILIES = {
    "numbers": r"""A | \sqrt{A^2} | A\sin^2 x+A\cos^2 x | x=A | y=A | x=y=A | \{A\} | A\% | x=A\% | \frac{A}{100}
        | \begin{pmatrix}A\end{pmatrix} | \log_2 2^A | \sum_{k=1}^{A} 1 | \int_0^A 1 dx""",
    "zero": r"""0 | \sin(A\pi) | \sqrt{A}^2-A | \cot\frac{\pi}{2} | x=0 | x=\cos\frac{\pi}{2}
        | (0, A, B) | (\ln 1, A, B)""",
    "rounded": r"\sqrt2 | 1.414214 | 1.4142135 | 1.414212 | -1.414214 | -\sqrt2 | \frac{2}{\sqrt2} | x=\sqrt2",
    "expressions": r"""(x+A)(x-B) | x^2+Ax-Bx-A\cdot B | y=(x+A)(x-B) | f(x)=(x-B)(x+A) | f(x)+A | A+f(x) | A+Bi
        | i(B-Ai) | \frac{d}{dx} Ax^2 | 2\cdot Ax | \infty | A+\infty | -\infty | A^{9^{9^9}} | {A}^{9^{9^9}}""",
    "complex": r"""A+Bi | z=A+Bi | z=B i+A | z=A\pm Bi | A\pm Bi | A-Bi, A+Bi | z=A-Bi, z=A+Bi | z=A-Bi
        | \sqrt{-1}B+A""",
    "lines": r"""y=Ax+B | Ax+B=y | Ax-y+B=0 | 2y=2\cdot Ax+2\cdot B | x=\frac{y-B}{A} | y-B=Ax | y=Ax-B | z=Ax+B
        | \frac{y-B}{x}=A | (y-Ax-B)^2=0""",
    "curves": r"""x^2+y^2=A^2 | \sqrt{x^2+y^2}=A | \frac{x^2}{A^2}+\frac{y^2}{A^2}=1 | y^2=A^2-x^2 | xy=A
        | y=\frac{A}{x} | \ln y=\ln A-\ln x | y=A\sin x | \frac{y}{A}=\sin x | y=\sqrt{A}x | y^2=Ax^2""",
    "roots": r"""x^2=A^2 | x^2-A^2=0 | x=\pm A | A, -A | x=A, x=-A | x=-A, A | \{-A, A\} | \{x \mid x^2=A^2\} | (-A, A)
        | \{-A\}\cup\{A\} | x\in\{A, -A\}""",
    "rays": r"""x>A | A<x | x-A>0 | 2x>2\cdot A | x\ge A | (A,\infty) | [A,\infty) | x\in(A,\infty) | \{x \mid x>A\}
        | \theta>A | x+y>A | A-y<x""",
    "intervals": r"""-A<x<B | B>x>-A | (-A,B) | (-A,B] | (-A,0]\cup(0,B) | (x+A)(x-B)<0 | x>-A \text{ and } x<B
        | x>-A, x<B | (-A,\infty)\cap(-\infty,B) | \begin{pmatrix}-A\\B\end{pmatrix} | -A, B""",
    "unions": r"""x<-A \text{ or } x>A | (-\infty,-A)\cup(A,\infty) | (A,\infty)\cup(-\infty,-A) | x^2>A^2 | |x|>A
        | \mathbb{R}\setminus[-A,A] | x\ne A | (-\infty,A)\cup(A,\infty) | \mathbb{R} | (-\infty,\infty) | \emptyset
        | x^2<-A | \{x\in\mathbb{Z} \mid 0<x<3\} | \{1,2\}""",
    "tuples": r"""(A,B,\frac12) | (A,B,0.5) | (B,A,0.5) | A,B,0.5 | 0.5,A,B | \{B,A,\frac12\} | (x,y,z)=(A,B,0.5)
        | x=A, y=B, z=0.5 | y=B, x=A, z=\frac12 | \begin{pmatrix}A&B&1/2\end{pmatrix} | (A,B,50\%) | (A,B,50)""",
    "nested": r"""(A,B),(0,-1) | \{(0,-1),(A,B)\} | (B,A),(0,-1) | y=Ax, y=-Bx | Ax-y=0, Bx+y=0
        | \begin{pmatrix}A&0\\B&2\end{pmatrix} | 2\begin{pmatrix}A/2&0\\B/2&1\end{pmatrix}
        | \begin{pmatrix}A&B\\0&2\end{pmatrix} | M=\begin{pmatrix}A&0\\B&2\end{pmatrix} | \frac{A}{""",
}


def spellings(family, a, b):
    return [each.replace("A", str(a)).replace("B", str(b)) for each in " ".join(FAMILIES[family].split()).split(" | ")]
