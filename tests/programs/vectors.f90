! Vectorised, with arrays on the stack, which takes DWARF expressions to unwind.
module fields
contains
    subroutine relax(n, total)
        integer, intent(in) :: n
        real(8), intent(inout) :: total
        real(8) :: work(n)
        work = [(sin(total + i), i = 1, n)]
        total = sum(work * work) / n
    end subroutine
end module

program vectors
    use fields
    real(8) :: total = 1
    real :: now = 0
    integer :: step
    do while (now < 2)
        do step = 1, 2000
            call relax(200 + command_argument_count(), total)
        end do
        call cpu_time(now)
    end do
    if (total < 0) print *, total
end program
