from eqxrl import main

main()
