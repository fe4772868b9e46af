from bnnadv.cli import main

main()
