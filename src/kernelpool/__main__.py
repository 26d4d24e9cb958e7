from kernelpool.cli import main

main()
